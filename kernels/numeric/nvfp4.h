// NVFP4 activations: E2M1 values, an E4M3 scale for each 16 of them, and a scale for the token.
#pragma once

#include "numeric/token_scale.h"

namespace sprat {

constexpr int kNvfp4Block = 16;

SPRAT_INLINE TokenScale nvfp4_token_scale(uint32_t largest, const float* fixed) {
  return TokenScale::spanning(largest, largest_of(SPRAT_E2M1) * largest_of(SPRAT_E4M3), fixed);
}

// Each value becomes its code times its block's scale, which is exact in both 16-bit types.
SPRAT_INLINE void quantize_nvfp4_block(float* values, const TokenScale& token) {
  constexpr float kTop = largest_of(SPRAT_E2M1);
  float largest = 0;
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kNvfp4Block; ++at) {
    values[at] = token.is_finite() ? values[at] * token.inverse : 0;
    largest = at_least(largest, __builtin_fabsf(values[at]));
  }
  const float scale =
      round_to_narrow(at_most(largest / kTop, largest_of(SPRAT_E4M3)), fields_of(SPRAT_E4M3));
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kNvfp4Block; ++at) {
    const float size = at_most(__builtin_fabsf(values[at]) / (scale == 0 ? 1 : scale), kTop);
    values[at] =
        __builtin_copysignf(round_to_narrow(size, fields_of(SPRAT_E2M1)) * scale, values[at]);
  }
}

}  // namespace sprat
