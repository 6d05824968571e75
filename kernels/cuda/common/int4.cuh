// Turns packed int4 words into 16-bit A operands: (code - zero) * scale, rounded once.
#pragma once

#include <type_traits>

#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"

namespace sprat::cuda {

// A decoder holds one group's constants for a lane's two channels. The even channel's codes are the
// low nibbles of a word's bytes, and the odd one's the high nibbles. Both are read as floats where
// they lie, so a word needs one shift. Sums must be multiplied by kSumFactor.
template <class Nibbles>
struct WordDecoder : Nibbles {
  SPRAT_DEVICE void decode(uint32_t word, uint32_t (&operand)[4]) const {
    operand[0] = this->even(word);
    operand[1] = this->odd(word);
    operand[2] = this->even(word >> 8);
    operand[3] = this->odd(word >> 8);
  }
};

template <class Half>
SPRAT_DEVICE uint32_t load_scale_pair(const Gemm& gemm, const uint8_t* scales) {
  using Other = typename Half::Other;
  const uint32_t bits = *reinterpret_cast<const uint32_t*>(scales);
  return gemm.foreign_scales ? pair_bits(Half::round(Other::widen(as_pair<Other>(bits)))) : bits;
}

// For any zero point and either type: an exact subtraction, then a multiply.
template <class HalfType>
class ShiftedNibbles {
 public:
  using Half = HalfType;
  static constexpr float kSumFactor = 1;

  // `scales` and `zeros` point at this lane's pair of channels in a group record.
  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t* zeros) {
    const uint32_t scale_pair = load_scale_pair<Half>(gemm, scales);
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

 private:
  using Pair = typename Half::Pair;

  // Powers of two at which the nibble's lowest bit is worth one: 128 in bf16; 1024 and 64 in fp16.
  static constexpr uint32_t kEvenBase = Half::kIsBf16 ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kOddBase = Half::kIsBf16 ? 0 : 0x54005400;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kBf16TwoTo127 = 0x7f007f00;
  static constexpr uint32_t kBf16Four = 0x40804080;

  SPRAT_DEVICE static Pair pair(uint32_t bits) { return as_pair<Half>(bits); }

  Pair even_scale_, odd_scale_, even_offset_, odd_offset_;
};

// For bf16 without zero points: one multiply-add, where bf16 arithmetic is what limits the loop.
//
// A bare nibble is the subnormal code * 2^-133, or 2^-129 if high, and 8 * scale is exact, so the
// result is still rounded once. No bf16 can undo so small a factor, so weights come out 2^32 too
// small. That is why a scale must be below 2^26.
template <class HalfType>  // A template, because 7.5 does not even declare the instruction.
class SymmetricNibbles {
  static_assert(HalfType::kIsBf16);

 public:
  using Half = HalfType;
  static constexpr float kSumFactor = 0x1p32f;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t*) {
    constexpr uint32_t kTwoTo101And97 = 0x70007200, kMinusTwoToMinus29 = 0xb100b100;
    const auto pair = as_pair<Half>(load_scale_pair<Half>(gemm, scales));
    scales_ = __hmul2(pair, as_pair<Half>(kTwoTo101And97));
    offsets_ = __hmul2(pair, as_pair<Half>(kMinusTwoToMinus29));
  }

  SPRAT_DEVICE uint32_t even(uint32_t word) const {
    return pair_bits(__hfma2(as_pair<Half>(word & 0x000f000f), __low2bfloat162(scales_),
                             __low2bfloat162(offsets_)));
  }

  SPRAT_DEVICE uint32_t odd(uint32_t word) const {
    return pair_bits(__hfma2(as_pair<Half>(word & 0x00f000f0), __high2bfloat162(scales_),
                             __high2bfloat162(offsets_)));
  }

 private:
  typename Half::Pair scales_, offsets_;
};

template <class Half>
using Int4Decoder = WordDecoder<ShiftedNibbles<Half>>;
using SymmetricInt4Decoder = WordDecoder<SymmetricNibbles<Bf16>>;

// Calls `visit` with the type of the decoder that the problem needs.
template <class Visit>
void with_decoder(const Gemm& gemm, Visit visit) {
  if (!gemm.bf16) return visit(std::type_identity<Int4Decoder<Fp16>>{});
  if (gemm.zero_point) return visit(std::type_identity<Int4Decoder<Bf16>>{});
  visit(std::type_identity<SymmetricInt4Decoder>{});
}

}  // namespace sprat::cuda
