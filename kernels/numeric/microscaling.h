// OCP MX: 32 values share a power of two, which is held as its biased exponent (E8M0).
#pragma once

#include "numeric/elements.h"

namespace sprat {

constexpr int kMxBlock = 32;

// Byte 0 is an fp32 subnormal, and byte 255 is NaN.
SPRAT_INLINE float e8m0_to_float(uint32_t byte) {
  return bits_as<float>(byte << 23 | (byte == 0 || byte == 255 ? 1u << 22 : 0));
}

// Rounds the values of one block, by the floor rule.
class MxBlock {
 public:
  // `largest` is as `largest_bits` gives it.
  SPRAT_INLINE MxBlock(uint32_t largest, int element)
      : fields_(fields_of(element)), top_(largest_of(element)) {
    const int exponent = largest >> 23, top_exponent = (bits_as<uint32_t>(top_) >> 23) - 127;
    byte_ = exponent == 255 ? 255 : at_least(exponent - top_exponent, 0);
  }

  SPRAT_INLINE uint32_t scale_byte() const { return byte_; }

  // Zero in a block that is not finite.
  SPRAT_INLINE uint32_t code(float value) const {
    return byte_ == 255 ? 0 : float_to_narrow(with_sign_of(value, size(value)), fields_);
  }

  // Its code times the scale. That is exact in whichever float type the value came from.
  SPRAT_INLINE float rounded(float value) const {
    return with_sign_of(value, round_to_narrow(size(value), fields_) * e8m0_to_float(byte_));
  }

 private:
  SPRAT_INLINE float size(float value) const {
    return at_most(__builtin_fabsf(value) * bits_as<float>((254 - byte_) << 23), top_);
  }

  SPRAT_INLINE static float with_sign_of(float value, float size) {
    return bits_as<float>(bits_as<uint32_t>(size) | (bits_as<uint32_t>(value) & 0x80000000));
  }

  FloatFields fields_;
  float top_;
  uint32_t byte_;
};

SPRAT_INLINE void quantize_mx_block(float* values, int element) {
  const MxBlock block(largest_bits<kMxBlock>(values), element);
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kMxBlock; ++at) values[at] = block.rounded(values[at]);
}

}  // namespace sprat
