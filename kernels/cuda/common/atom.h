// An atom is one tensor-core multiply: what its operands are made of, and how many inputs it takes.
#pragma once

#include <type_traits>

#include "numeric/elements.h"

namespace sprat::cuda {

template <int Weight, int Input = Weight>
struct Atom {
  static constexpr int kWeight = Weight, kInput = Input;
  static constexpr int kInputBytes = is_half(Input) ? 2 : 1;  // As x lies in memory.
  static constexpr int kInputs = 256 / bits_of(Input);
  static constexpr int kXRegisters = kInputs * kInputBytes / 16;  // For 8 tokens.

  using Sum = std::conditional_t<is_integer(Input), int32_t, float>;
  using Operand = uint32_t[4];  // A lane's share of 16 channels.
};

}  // namespace sprat::cuda
