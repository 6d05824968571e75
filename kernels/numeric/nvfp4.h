// NVFP4 activations: E2M1 values, an E4M3 scale for each 16 of them, and a scale for the token.
#pragma once

#include "numeric/token_scale.h"

namespace sprat {

constexpr int kNvfp4Block = 16;

SPRAT_INLINE TokenScale nvfp4_token_scale(uint32_t largest, const float* fixed) {
  return TokenScale::spanning(largest, largest_of(SPRAT_E2M1) * largest_of(SPRAT_E4M3), fixed);
}

// Rounds the values of one block.
class Nvfp4Block {
 public:
  // `largest` is as `largest_bits` gives it, before the token's scale.
  SPRAT_INLINE Nvfp4Block(uint32_t largest, const TokenScale& token) : token_(token) {
    const float wanted = scaled(bits_as<float>(largest)) / largest_of(SPRAT_E2M1);
    scale_ = round_to_narrow(at_most(wanted, largest_of(SPRAT_E4M3)), fields_of(SPRAT_E4M3));
  }

  SPRAT_INLINE uint32_t scale_byte() const {
    return float_to_narrow(scale_, fields_of(SPRAT_E4M3));
  }

  SPRAT_INLINE uint32_t code(float value) const {
    return float_to_narrow(__builtin_copysignf(size(value), scaled(value)), fields_of(SPRAT_E2M1));
  }

  // Its code times the block's scale, which is exact in both 16-bit types.
  SPRAT_INLINE float rounded(float value) const {
    return __builtin_copysignf(round_to_narrow(size(value), fields_of(SPRAT_E2M1)) * scale_,
                               scaled(value));
  }

 private:
  SPRAT_INLINE float scaled(float value) const {
    return token_.is_finite() ? value * token_.inverse : 0;
  }

  SPRAT_INLINE float size(float value) const {
    return at_most(__builtin_fabsf(scaled(value)) / (scale_ == 0 ? 1 : scale_),
                   largest_of(SPRAT_E2M1));
  }

  TokenScale token_;
  float scale_;
};

SPRAT_INLINE void quantize_nvfp4_block(float* values, const TokenScale& token) {
  const Nvfp4Block block(largest_bits<kNvfp4Block>(values), token);
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kNvfp4Block; ++at) values[at] =
      block.rounded(values[at]);
}

}  // namespace sprat
