// The scale that a token's activations, or a block of them, are quantized by, on every back end.
#pragma once

#include "numeric/elements.h"

namespace sprat {

struct TokenScale {
  float scale;    // NaN for a token that holds NaN or infinity, whose codes are then all zero.
  float inverse;  // Activations are multiplied by this, and rounded.

  SPRAT_INLINE explicit TokenScale(float its_scale) : scale(its_scale), inverse(1 / its_scale) {}

  // `largest` is as `largest_bits` gives it, and `fixed` as SpratActivations has it.
  SPRAT_INLINE TokenScale(uint32_t largest, int element, const float* fixed = nullptr)
      : TokenScale(spanning(largest, largest_of(element), fixed)) {}

  SPRAT_INLINE static TokenScale spanning(uint32_t largest, float top, const float* fixed) {
    if (largest >= 0x7f800000) return TokenScale(bits_as<float>(0x7fc00000));
    return TokenScale(fixed ? *fixed : at_least(bits_as<float>(largest) / top, 0x1p-126f));
  }

  SPRAT_INLINE bool is_finite() const { return scale == scale; }

  // Within the element's range, which only a fixed scale can leave.
  SPRAT_INLINE float scaled(float value, int element) const {
    const float top = largest_of(element);
    return at_least(at_most(value * inverse, top), -top - is_integer(element));
  }

  // The multiply must not be fused with the rounding.
  SPRAT_INLINE uint8_t code(float value, int element) const {
    if (!is_finite()) return 0;
    if (is_integer(element)) return float_to_int8(scaled(value, element));
    return float_to_narrow(scaled(value, element), fields_of(element));
  }
};

}  // namespace sprat
