// Decoders: they turn packed int4 words into 16-bit A operands.
//
// A decoder holds one group's constants for a lane's two channels. The even channel's codes are the
// low nibbles of a word's bytes, and the odd one's the high nibbles. Both are read as floats where
// they lie, so a word needs one shift. Each decoder has
//
//   load_group    reads the lane's scales and zero points from a group record
//   even, odd     two weights of one channel
//   kSumFactor    what the final sums must be multiplied by
//   ForFewTokens  the decoder for a mainloop that can scale each group's sums, which is cheaper
//                 there; if that has kScalesSums, the sums go through add_scaled
#pragma once

#include <type_traits>

#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"

namespace sprat::cuda {

template <class Decoder>
SPRAT_DEVICE void decode(const Decoder& decoder, uint32_t word, uint32_t (&operand)[4]) {
  operand[0] = pair_bits(decoder.even(word));
  operand[1] = pair_bits(decoder.odd(word));
  operand[2] = pair_bits(decoder.even(word >> 8));
  operand[3] = pair_bits(decoder.odd(word >> 8));
}

template <class Half>
SPRAT_DEVICE typename Half::Pair load_scale_pair(const Gemm& gemm, const uint8_t* scales) {
  using Other = typename Half::Other;
  const uint32_t bits = *reinterpret_cast<const uint32_t*>(scales);
  return as_pair<Half>(
      gemm.foreign_scales ? pair_bits(Half::round(Other::widen(as_pair<Other>(bits)))) : bits);
}

// code - zero, exactly.
template <class HalfType>
class Int4Differences {
 public:
  using Half = HalfType;
  using Pair = typename Half::Pair;
  static constexpr float kSumFactor = 1;

  SPRAT_DEVICE Pair even(uint32_t word) const {
    return __hadd2(as_pair<Half>(mask_and_set<0x000f000f, kEvenBase>(word)), even_offset_);
  }

  // In bf16 a high nibble reaches into the exponent. That is linear only at the very bottom of the
  // range, where it reads as code * 2^-129; times 2^127 it is a quarter of the code.
  SPRAT_DEVICE Pair odd(uint32_t word) const {
    const Pair code = as_pair<Half>(mask_and_set<0x00f000f0, kOddBase>(word));
    if constexpr (Half::kIsBf16) {
      return __hfma2(code, as_pair<Half>(kBf16TwoTo127), odd_offset_);
    } else {
      return __hadd2(code, odd_offset_);
    }
  }

 protected:
  SPRAT_DEVICE void load_zeros(const Gemm& gemm, const uint8_t* zeros) {
    const uint32_t bytes =
        gemm.zero_point ? *reinterpret_cast<const uint16_t*>(zeros) : kInt4Midpoint * 0x101;
    even_offset_ = as_pair<Half>(__byte_perm(bytes, kEvenBase | kSigns, 0x5050));
    odd_offset_ = as_pair<Half>(__byte_perm(bytes << 4, kOddBase | kSigns, 0x5151));
    if constexpr (Half::kIsBf16) odd_offset_ = __hmul2(odd_offset_, as_pair<Half>(kBf16TwoTo127));
  }

  // The scales that make up for that quarter.
  SPRAT_DEVICE static Pair load_scales(const Gemm& gemm, const uint8_t* scales) {
    constexpr uint32_t kBf16OneAndFour = 0x40803f80;
    const Pair pair = load_scale_pair<Half>(gemm, scales);
    if constexpr (Half::kIsBf16) {
      return __hmul2(pair, as_pair<Half>(kBf16OneAndFour));
    } else {
      return pair;
    }
  }

 private:
  // Powers of two at which the nibble's lowest bit is worth one: 128 in bf16; 1024 and 64 in fp16.
  static constexpr uint32_t kEvenBase = Half::kIsBf16 ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kOddBase = Half::kIsBf16 ? 0 : 0x54005400;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kBf16TwoTo127 = 0x7f007f00;

  Pair even_offset_, odd_offset_;
};

// For any zero point and either type. The weights are left unscaled.
template <class Half>
class Int4SumScaler : public Int4Differences<Half> {
 public:
  static constexpr bool kScalesSums = true;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t* zeros) {
    this->load_zeros(gemm, zeros);
    scales_ = Half::widen(this->load_scales(gemm, scales));
  }

  template <int Sums>
  SPRAT_DEVICE void add_scaled(float (&totals)[Sums], const float (&group)[Sums]) const {
#pragma unroll
    for (int at = 0; at < Sums; ++at) {
      totals[at] += group[at] * (at % 4 < 2 ? scales_.x : scales_.y);
    }
  }

 private:
  float2 scales_;
};

// For any zero point and either type: the difference times the scale, rounded once.
template <class Half>
class Int4Decoder : public Int4Differences<Half> {
  using Differences = Int4Differences<Half>;

 public:
  using ForFewTokens = Int4SumScaler<Half>;
  static constexpr bool kScalesSums = false;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t* zeros) {
    this->load_zeros(gemm, zeros);
    scales_ = this->load_scales(gemm, scales);
  }

  SPRAT_DEVICE auto even(uint32_t word) const {
    return __hmul2(Differences::even(word), Half::both_low(scales_));
  }
  SPRAT_DEVICE auto odd(uint32_t word) const {
    return __hmul2(Differences::odd(word), Half::both_high(scales_));
  }

 private:
  typename Half::Pair scales_;
};

// For bf16 without zero points: a single multiply-add.
//
// A bare nibble is the subnormal code * 2^-133, or 2^-129 if high, and 8 * scale is exact, so the
// result is still rounded once. No bf16 can undo so small a factor, so weights come out 2^32 too
// small. That is why a scale must be below 2^26.
template <class HalfType = Bf16>  // A template, because 7.5 does not even declare the instruction.
class SymmetricInt4Decoder {
  static_assert(HalfType::kIsBf16);

 public:
  using Half = HalfType;
  using ForFewTokens = SymmetricInt4Decoder;
  static constexpr bool kScalesSums = false;
  static constexpr float kSumFactor = 0x1p32f;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t*) {
    constexpr uint32_t kTwoTo101And97 = 0x70007200, kMinusTwoToMinus29 = 0xb100b100;
    const auto pair = load_scale_pair<Half>(gemm, scales);
    scales_ = __hmul2(pair, as_pair<Half>(kTwoTo101And97));
    offsets_ = __hmul2(pair, as_pair<Half>(kMinusTwoToMinus29));
  }

  SPRAT_DEVICE auto even(uint32_t word) const {
    return __hfma2(as_pair<Half>(word & 0x000f000f), Half::both_low(scales_),
                   Half::both_low(offsets_));
  }

  SPRAT_DEVICE auto odd(uint32_t word) const {
    return __hfma2(as_pair<Half>(word & 0x00f000f0), Half::both_high(scales_),
                   Half::both_high(offsets_));
  }

 private:
  typename Half::Pair scales_, offsets_;
};

// Calls `visit` with the type of the decoder that the problem needs.
template <class Visit>
void with_decoder(const Gemm& gemm, Visit visit) {
  if (!gemm.bf16) return visit(std::type_identity<Int4Decoder<Fp16>>{});
  if (gemm.zero_point) return visit(std::type_identity<Int4Decoder<Bf16>>{});
  visit(std::type_identity<SymmetricInt4Decoder<>>{});
}

}  // namespace sprat::cuda
