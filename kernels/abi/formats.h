// The formats that formats.json lists for the back end being compiled, with each of their options.
#pragma once

#include <cstring>
#include <utility>

#include "abi/table.h"

namespace sprat {

struct Format {
  SpratQuant quant, activation;
};

constexpr Format kFormats[] = {
#include "listed_formats.inc"  // Written by cmake/formats.cmake.
};
constexpr int kFormatCount = sizeof kFormats / sizeof(Format);

inline int format_number(const SpratWeight& weight) {
  const Format wanted{weight.quant, weight.activation};
  for (int number = 0; number < kFormatCount; ++number) {
    if (std::memcmp(&kFormats[number], &wanted, sizeof wanted) == 0) return number;
  }
  throw std::runtime_error("it has no kernel for this format");
}

// Calls `visit` with the number of the weight's format, as a constant.
template <class Visit>
void with_format_number(const SpratWeight& weight, Visit visit) {
  [&]<int... Numbers>(int number, std::integer_sequence<int, Numbers...>) {
    ((number == Numbers ? visit(std::integral_constant<int, Numbers>{}) : void()), ...);
  }(format_number(weight), std::make_integer_sequence<int, kFormatCount>{});
}

}  // namespace sprat
