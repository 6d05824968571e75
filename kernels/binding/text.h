// The type of an operator's `str` argument.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace sprat {

// Not a plain std::string, since torch's headers before 2.14 leak each one that they unbox.
struct Text : std::string {
  using std::string::string;
};

}  // namespace sprat

template <>
struct torch::stable::detail::ToImpl<sprat::Text> {
  static sprat::Text call(StableIValue value, uint64_t /*version*/, bool /*is_internal*/) {
    const auto handle = to<StringHandle>(value);
    size_t length;
    const char* characters;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
    sprat::Text text(characters, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};
