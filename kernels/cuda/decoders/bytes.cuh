// Decoders for inputs that were rounded to eight bits or four.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

// The words are the operands.
template <int Weight, int Input = Weight>
struct Verbatim : DecoderDefaults<Atom<Weight, Input>, bits_of(Weight)> {
  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const { return words[reg]; }
};

// FP8 in blocks: the weights' scales and the inputs' both wait for a K tile's sums.
template <int Element>
struct Fp8Blocks : Verbatim<Element> {
  static constexpr int kScaleBytes = 4, kLeastGroup = kFp8Block;
  static constexpr bool kChannelScales = false, kTokenScales = false;
  static constexpr bool kScalesAccumulators = true, kInputScales = true;
  float2 scales;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* record, const uint8_t*) {
    scales = *reinterpret_cast<const float2*>(record);
  }
};

// As E4M3, a byte up to 16 is that many 512ths. A zigzag code is twice its size, less one if it is
// negative, and its lowest bit is its sign.
template <int Input>
struct Int4AsFp8 : DecoderDefaults<Atom<SPRAT_E4M3, Input>, 4> {
  static constexpr int kScaleBytes = 2;
  static constexpr bool kChannelScales = false, kScalesAccumulators = true;
  static constexpr float kAccumulatorFactor = 256;
  float2 scales;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* record, const uint8_t*) {
    const uint32_t pair = *reinterpret_cast<const uint32_t*>(record);
    scales = widen(pair, gemm.bf16 == gemm.foreign_scales ? SPRAT_FP16 : SPRAT_BF16);
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const uint32_t nibbles = words[reg % 4] >> reg / 4 * 4;
    return (nibbles & 0x0f0f0f0f) + (nibbles & 0x01010101) * 0x81;
  }
};

// A signed nibble at the top of a byte is 16 times its value, with no sign to extend.
// `Input` only tells apart the one that has a substitute.
template <int Input>
struct WidenedInt4 : DecoderDefaults<Atom<SPRAT_INT8>, 4> {
  static constexpr float kAccumulatorFactor = 1.0f / 16;

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return (reg < 4 ? words[reg] << 4 : words[reg - 4]) & 0xf0f0f0f0;
  }
};

template <>
struct ForInt4Cores<WidenedInt4<SPRAT_INT4>> : std::type_identity<Verbatim<SPRAT_INT4>> {};

// int4 to int8 by a group's scale, two weights a multiply-add, in 16-bit fixed point.
class TwoLevelInt4 : public DecoderDefaults<Atom<SPRAT_INT8>, 4> {
 public:
  static constexpr int kScaleBytes = 1;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* scales, const uint8_t*) {
    // A half, to round. The upper weight gets a bit more, which a negative lower one borrows.
    constexpr uint32_t kHalves = 0x00810080;
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
      steps_[channel] = int8_t(scales[channel]) * (256 >> kGroupScaleFractionBits);
      offsets_[channel] = kHalves - steps_[channel] * (midpoint(4) * 0x10001);
    }
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const uint32_t word = words[reg % 4], mask = reg < 4 ? 0x000f000f : 0x00f000f0;
    const uint32_t step = steps_[reg % 2] >> (reg < 4 ? 0 : 4), offset = offsets_[reg % 2];
    return __byte_perm((word & mask) * step + offset, (word >> 8 & mask) * step + offset, 0x7351);
  }

 private:
  int32_t steps_[2];
  uint32_t offsets_[2];
};

}  // namespace sprat::cuda
