// The scale that a token's activations are quantized by, on every back end.
#pragma once

#include "numeric/elements.h"

namespace sprat {

struct TokenScale {
  float scale;    // NaN for a token that holds NaN or infinity, whose codes are then all zero.
  float inverse;  // Activations are multiplied by this, and rounded.

  // `largest` is the bits of the token's largest magnitude. As integers, those rank NaN highest.
  SPRAT_INLINE TokenScale(uint32_t largest, int element) {
    scale = largest < 0x7f800000
                ? at_least(bits_as<float>(largest) / largest_of(element), 0x1p-126f)
                : bits_as<float>(0x7fc00000);
    inverse = 1 / scale;
  }

  SPRAT_INLINE bool is_finite() const { return scale == scale; }

  // The multiply must not be fused with the rounding.
  SPRAT_INLINE uint8_t code(float value, int element) const {
    if (!is_finite()) return 0;
    if (is_integer(element)) return float_to_int8(value * inverse);
    return float_to_narrow(value * inverse, fields_of(element));
  }
};

}  // namespace sprat
