// Decoders of integer weights with 16-bit group scales, for 16-bit inputs.
//
// Codes are read as floats where they lie, in the low byte of each half of a word.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

template <class Half, int Bits>
struct GroupedIntegers : DecoderDefaults<Atom<Half::kElement>, Bits> {
  using Pair = typename Half::Pair;
  static constexpr int kScaleBytes = 2;
  static constexpr bool kChannelScales = false;
  static constexpr int kUsualGroup = Bits == 2 ? kChunkInputs : kTileK;
  // The odd channel's codes are left where they are, this far up, so that it needs no shift.
  static constexpr int kOddShift = Bits % 8;

  // A register's two codes, among `Extra` bits.
  template <uint32_t Extra>
  SPRAT_DEVICE static Pair codes(const uint32_t* words, int reg) {
    if constexpr (Bits == 8) {
      return as_pair<Half>(__byte_perm(words[reg / 2], Extra, reg % 2 ? 0x5351 : 0x5250));
    } else {
      constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x10001;
      const uint32_t both = of_both_channels(words, reg);
      return as_pair<Half>(reg % 2 ? mask_and_set<kMask << kOddShift, Extra>(both)
                                   : mask_and_set<kMask, Extra>(both));
    }
  }

  SPRAT_DEVICE static uint32_t of_both_channels(const uint32_t* words, int reg) {
    if constexpr (Bits == 3) {
      const uint32_t gathered = select_bits(0x03030303, words[0] >> 6,
                                            select_bits(0x0c0c0c0c, words[1] >> 4, words[2] >> 2));
      return (reg < 12 ? words[reg / 4] : gathered) >> reg % 4 / 2 * 8;
    }
    return words[reg * Bits / 16] >> reg / 2 * 2 * Bits % 16;
  }

  SPRAT_DEVICE static Pair load_scale_pair(const Gemm& gemm, const uint8_t* scales) {
    const uint32_t bits = *reinterpret_cast<const uint32_t*>(scales);
    return as_pair<Half>(gemm.foreign_scales ? from_other_half<Half>(bits) : bits);
  }
};

// code - zero, exactly.
//
// A code is put under a power of two at which its lowest bit is worth one. bf16 has room for that
// only in seven bits. A high nibble or a byte reaches into its exponent, which is linear only
// at the very bottom of the range; times 2^127, that is a quarter or a 64th of the code.
template <class Half, int Bits>
class IntegerDifferences : public GroupedIntegers<Half, Bits> {
  using Base = GroupedIntegers<Half, Bits>;

 protected:
  using Pair = typename Half::Pair;

  SPRAT_DEVICE Pair difference(const uint32_t* words, int reg) const {
    return reg % 2 ? subtract<kOddBase>(words, reg, odd_offset_)
                   : subtract<kEvenBase>(words, reg, even_offset_);
  }

  SPRAT_DEVICE void load_zeros(const Gemm& gemm, const uint8_t* zeros) {
    const uint32_t bytes =
        gemm.zero_point ? *reinterpret_cast<const uint16_t*>(zeros) : midpoint(Bits) * 0x101;
    even_offset_ = offset<kEvenBase>(bytes, 0x5050);
    // In bf16, the base's exponent may reach into the low byte.
    odd_offset_ = offset<kOddBase>(bytes << Base::kOddShift | (kOddBase & 255) << 8, 0x5151);
  }

  // The scales that make up for that quarter or 64th.
  SPRAT_DEVICE static Pair load_scales(const Gemm& gemm, const uint8_t* scales) {
    constexpr uint32_t kBf16OneAndFour = 0x40803f80, kBf16SixtyFours = 0x42804280;
    const Pair pair = Base::load_scale_pair(gemm, scales);
    if constexpr (Half::kIsBf16 && Bits >= 4) {
      return __hmul2(pair, as_pair<Half>(Bits == 4 ? kBf16OneAndFour : kBf16SixtyFours));
    } else {
      return pair;
    }
  }

 private:
  // For a code that lies this far up, or 0 for the bottom of the range.
  static constexpr uint32_t base_for(int shift) {
    constexpr FloatFields kFields = fields_of(Half::kElement);
    if (shift + Bits > kFields.mantissa) return 0;
    return (kFields.bias() + kFields.mantissa - shift << kFields.mantissa) * 0x10001;
  }
  static constexpr uint32_t kEvenBase = base_for(0), kOddBase = base_for(Base::kOddShift);
  static constexpr uint32_t kSigns = 0x80008000, kBf16TwoTo127 = 0x7f007f00;

  template <uint32_t Power>
  SPRAT_DEVICE static Pair subtract(const uint32_t* words, int reg, Pair offset) {
    const Pair codes = Base::template codes<Power>(words, reg);
    return Power ? __hadd2(codes, offset) : __hfma2(codes, as_pair<Half>(kBf16TwoTo127), offset);
  }

  template <uint32_t Power>
  SPRAT_DEVICE static Pair offset(uint32_t zeros, uint32_t selector) {
    const Pair negated = as_pair<Half>(__byte_perm(zeros, Power | kSigns, selector));
    return Power ? negated : __hmul2(negated, as_pair<Half>(kBf16TwoTo127));
  }

  Pair even_offset_, odd_offset_;
};

// For any zero point and either type: the difference times the scale, rounded once.
template <class Half, int Bits>
class IntegerDecoder : public IntegerDifferences<Half, Bits> {
 public:
  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t* zeros) {
    this->load_zeros(gemm, zeros);
    scales_ = this->load_scales(gemm, scales);
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return pair_bits(__hmul2(this->difference(words, reg), of_channel<Half>(scales_, reg)));
  }

 private:
  typename Half::Pair scales_;
};

// The same, with the weights left unscaled.
template <class Half, int Bits>
class IntegerAccumulatorScaler : public IntegerDifferences<Half, Bits> {
 public:
  static constexpr bool kScalesAccumulators = true;
  float2 scales;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* record, const uint8_t* zeros) {
    this->load_zeros(gemm, zeros);
    scales = Half::widen(this->load_scales(gemm, record));
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return pair_bits(this->difference(words, reg));
  }
};

template <class Half, int Bits>
struct ForFewTokens<IntegerDecoder<Half, Bits>>
    : std::type_identity<IntegerAccumulatorScaler<Half, Bits>> {};

// For bf16 without zero points: a single multiply-add.
//
// A bare code is the subnormal code * 2^-133, or more if the odd channel's, and midpoint * scale is
// exact, so the result is still rounded once. No bf16 can undo so small a factor, so weights come
// out 2^32 too small. That is why a scale must be below 2^26.
template <int Bits,
          class Half = Bf16>  // A parameter, because 7.5 does not declare the instruction.
class SymmetricDecoder : public GroupedIntegers<Half, Bits> {
  using Base = GroupedIntegers<Half, Bits>;
  static_assert(Half::kIsBf16);

 public:
  static constexpr float kAccumulatorFactor = 0x1p32f;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* scales, const uint8_t*) {
    constexpr uint32_t kSteps = Half::power_of_two(101) | Half::power_of_two(101 - Base::kOddShift)
                                                              << 16;
    constexpr uint32_t kOffsets = (Half::power_of_two(Bits - 33) | 0x8000) * 0x10001;
    const auto pair = Base::load_scale_pair(gemm, scales);
    scales_ = __hmul2(pair, as_pair<Half>(kSteps));
    offsets_ = __hmul2(pair, as_pair<Half>(kOffsets));
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return pair_bits(__hfma2(Base::template codes<0>(words, reg), of_channel<Half>(scales_, reg),
                             of_channel<Half>(offsets_, reg)));
  }

 private:
  typename Half::Pair scales_, offsets_;
};

}  // namespace sprat::cuda
