// Turns packed int4 words into 16-bit A operands: (code - zero) * scale, rounded once.
#pragma once

#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"

namespace sprat::cuda {

// Holds one group's constants for a lane's two channels. The even channel's codes are the low
// nibbles of a word's bytes and the odd one's the high nibbles. Both are read as floats where they
// lie, so a word needs one shift, and every step but the last multiply is exact.
template <class HalfType>
class Int4Decoder {
 public:
  using Half = HalfType;

  // `scales` and `zeros` point at this lane's pair of channels in a group record.
  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t* zeros) {
    uint32_t scale_pair = *reinterpret_cast<const uint32_t*>(scales);
    if (gemm.foreign_scales) {
      using Other = typename Half::Other;
      scale_pair = pair_bits(Half::round(Other::widen(as_pair<Other>(scale_pair))));
    }
    const uint32_t zero_pair =
        gemm.zero_point ? *reinterpret_cast<const uint16_t*>(zeros) : kInt4Midpoint * 0x101;
    even_scale_ = pair(__byte_perm(scale_pair, 0, 0x1010));
    odd_scale_ = pair(__byte_perm(scale_pair, 0, 0x3232));
    even_offset_ = pair(__byte_perm(zero_pair, kEvenBase | kSigns, 0x5050));
    odd_offset_ = pair(__byte_perm(zero_pair << 4, kOddBase | kSigns, 0x5151));
    if constexpr (Half::kIsBf16) {
      odd_offset_ = __hmul2(odd_offset_, pair(kBf16TwoTo127));
      odd_scale_ = __hmul2(odd_scale_, pair(kBf16Four));
    }
  }

  SPRAT_DEVICE void decode(uint32_t word, uint32_t (&operand)[4]) const {
    operand[0] = even(word);
    operand[1] = odd(word);
    operand[2] = even(word >> 8);
    operand[3] = odd(word >> 8);
  }

 private:
  using Pair = typename Half::Pair;

  // Powers of two at which the nibble's lowest bit is worth one: 128 in bf16; 1024 and 64 in fp16.
  static constexpr uint32_t kEvenBase = Half::kIsBf16 ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kOddBase = Half::kIsBf16 ? 0 : 0x54005400;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kBf16TwoTo127 = 0x7f007f00;
  static constexpr uint32_t kBf16Four = 0x40804080;

  SPRAT_DEVICE static Pair pair(uint32_t bits) { return as_pair<Half>(bits); }

  SPRAT_DEVICE uint32_t even(uint32_t word) const {
    const Pair code = pair(mask_and_set<0x000f000f, kEvenBase>(word));
    return pair_bits(__hmul2(__hadd2(code, even_offset_), even_scale_));
  }

  // In bf16 a high nibble reaches into the exponent. That is linear only at the very bottom of the
  // range, where it reads as code * 2^-129; times 2^127 it is a quarter of the code.
  SPRAT_DEVICE uint32_t odd(uint32_t word) const {
    const Pair code = pair(mask_and_set<0x00f000f0, kOddBase>(word));
    if constexpr (Half::kIsBf16) {
      return pair_bits(__hmul2(__hfma2(code, pair(kBf16TwoTo127), odd_offset_), odd_scale_));
    } else {
      return pair_bits(__hmul2(__hadd2(code, odd_offset_), odd_scale_));
    }
  }

  Pair even_scale_, odd_scale_, even_offset_, odd_offset_;
};

}  // namespace sprat::cuda
