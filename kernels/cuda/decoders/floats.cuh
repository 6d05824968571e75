// Decoding floats of four to eight bits, for 16-bit inputs.
#pragma once

#include "cuda/common/lane_words.h"
#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

// The word, rotated to bring bit `from` to bit `to`.
SPRAT_DEVICE uint32_t move_bit(uint32_t word, int from, int to) {
  // A plain shift where nothing wraps round, since it can run on either of two pipes.
  return to >= from ? word << (to - from) : __funnelshift_r(word, word, from - to);
}

// A code's exponent goes to the bottom of the wider exponent, which is right for subnormals too,
// but leaves every value kShortfall powers of two too small.
template <class Half, int Element>
class FloatBits : public DecoderDefaults<Atom<Half::kElement>, bits_of(Element)> {
  static constexpr int kBits = bits_of(Element);
  static constexpr int kLowestBit =
      fields_of(Half::kElement).mantissa - fields_of(Element).mantissa;
  static constexpr uint32_t kMagnitudes = (midpoint(kBits) - 1 << kLowestBit) * 0x10001;
  static constexpr uint32_t kSigns = 0x80008000;

 protected:
  static constexpr int kShortfall = fields_of(Half::kElement).bias() - fields_of(Element).bias();

  SPRAT_DEVICE static typename Half::Pair placed(const uint32_t* words, int reg) {
    const FloatPlaces places = FloatPlaces::of(kBits, reg);
    const uint32_t magnitudes = moved(words, reg, places.magnitude, kLowestBit);
    const bool together = places.sign.word == places.magnitude.word &&
                          places.sign.bit - places.magnitude.bit == 15 - kLowestBit;
    if (together) return as_pair<Half>(magnitudes & (kMagnitudes | kSigns));
    return as_pair<Half>((magnitudes & kMagnitudes) |
                         (moved(words, reg, places.sign, 15) & kSigns));
  }

 private:
  SPRAT_DEVICE static uint32_t moved(const uint32_t* words, int reg, BitPlace from, int to) {
    return move_bit(from.word == kGatheredWord ? gathered(words, reg) : words[from.word], from.bit,
                    to);
  }

  // As `before_gathering` has it.
  SPRAT_DEVICE static uint32_t gathered(const uint32_t* words, int reg) {
    if constexpr (kBits == 4) {
      // Three shifts in one multiply, as none of their bits meet.
      return (words[reg / 4] & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
    } else if constexpr (kBits == 8) {
      return select_bits(0x07000700, words[reg / 2] >> 4, words[reg / 2] << 4);
    } else {
      const uint32_t* three = words + reg / 8 * 3;
      return select_bits(0x00f000f0, three[0] << 4,
                         select_bits(0x0f000f00, three[1] << 8, three[2] << 12));
    }
  }
};

// For a scale a channel. In fp16 the epilogue makes up the shortfall. In bf16 the products would
// underflow first.
template <class Half, int Element>
class FloatDecoder : public FloatBits<Half, Element> {
  using Base = FloatBits<Half, Element>;

 public:
  static constexpr float kAccumulatorFactor = 1 << (Half::kIsBf16 ? 0 : Base::kShortfall);

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    if constexpr (Half::kIsBf16) {
      constexpr uint32_t kFactors = Half::power_of_two(Base::kShortfall) * 0x10001;
      return pair_bits(__hmul2(Base::placed(words, reg), as_pair<Half>(kFactors)));
    } else {
      return pair_bits(Base::placed(words, reg));
    }
  }
};

// For groups with fp32 scales. Each product is taken in fp32, and so is rounded only once.
template <class Half, int Element>
class GroupedFloatDecoder : public FloatBits<Half, Element> {
  using Base = FloatBits<Half, Element>;
  // Not all of bf16's shortfall fits in a scale.
  static constexpr int kLeft = Half::kIsBf16 ? 32 : 0;

 public:
  static constexpr int kScaleBytes = 4;
  static constexpr bool kChannelScales = false;
  static constexpr float kAccumulatorFactor = int64_t{1} << kLeft;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* scales, const uint8_t*) {
    const float factor = bits_as<float>(127 + Base::kShortfall - kLeft << 23);
    const float2 pair = *reinterpret_cast<const float2*>(scales);
    scales_ = {pair.x * factor, pair.y * factor};
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const float2 values = Half::widen(Base::placed(words, reg));
    const float scale = reg % 2 ? scales_.y : scales_.x;
    return pair_bits(Half::round({values.x * scale, values.y * scale}));
  }

 private:
  float2 scales_;
};

// The same, with the weights left unscaled.
template <class Half, int Element>
class FloatAccumulatorScaler : public FloatDecoder<Half, Element> {
 public:
  static constexpr bool kScalesAccumulators = true;
  static constexpr int kScaleBytes = 4;
  float2 scales;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* record, const uint8_t*) {
    // The epilogue is still that of the decoder that this stands in for.
    constexpr float kFactor = FloatDecoder<Half, Element>::kAccumulatorFactor /
                              GroupedFloatDecoder<Half, Element>::kAccumulatorFactor;
    const float2 pair = *reinterpret_cast<const float2*>(record);
    scales = {pair.x * kFactor, pair.y * kFactor};
  }
};

template <class Half, int Element>
struct ForFewTokens<GroupedFloatDecoder<Half, Element>>
    : std::type_identity<FloatAccumulatorScaler<Half, Element>> {};

}  // namespace sprat::cuda
