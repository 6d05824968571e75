// The decoder of MX and NVFP4 weights, for 16-bit inputs: a narrow float times its block's scale.
#pragma once

#include "cuda/common/scale_words.h"
#include "cuda/decoders/floats.cuh"

namespace sprat::cuda {

template <class Half, int Element, int Scale>
class BlockDecoder : public FloatBits<Half, Element> {
  using Base = FloatBits<Half, Element>;
  using Packed = ScaleWords<Scale>;
  static constexpr int kScaleWords = kChunkInputs / Packed::kGroup / 2;
  // Scales come out this many powers of two too large: as large as the type has room for.
  static constexpr int kBias = fields_of(Half::kElement).bias();
  static constexpr int kLift = Scale == SPRAT_E8M0 ? kBias : kBias - 8;

 public:
  static constexpr int kScaleBytes = 2 * kScaleWords;
  static constexpr int kUsualGroup = kChunkInputs, kLeastGroup = kChunkInputs;
  static constexpr bool kTokenScales = Scale == SPRAT_E4M3;  // If NVFP4's inputs are quantized too.
  static constexpr float kAccumulatorFactor = float(1 << (8 + Base::kShortfall - kLift)) / 256;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* scales, const uint8_t*) {
    if constexpr (kScaleWords == 1) {
      words_.x = *reinterpret_cast<const uint32_t*>(scales);
    } else {
      words_ = *reinterpret_cast<const uint2*>(scales);
    }
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const auto pair = scale_pair(reg / 4 * Base::Atom::kInputs / Packed::kGroup);
    return pair_bits(__hmul2(Base::placed(words, reg), of_channel<Half>(pair, reg)));
  }

 private:
  // Of the lane's two channels.
  SPRAT_DEVICE typename Half::Pair scale_pair(int group) const {
    const uint32_t word = group < 2 ? words_.x : words_.y;
    const auto moved = [&](int to) {
      return move_bit(word, Packed::kRotation + group % 2 * 8, to);
    };
    if constexpr (Scale == SPRAT_E8M0 && Half::kIsBf16) {
      return as_pair<Half>(moved(7) & 0x7f807f80);
    } else if constexpr (Scale == SPRAT_E8M0) {
      // The top five bits' worth of exponents. Smaller scales become zero.
      return as_pair<Half>(__vmaxu2(moved(7) & 0x7f807f80, 0x70007000) << 3 & 0x7c007c00);
    } else if constexpr (Half::kIsBf16) {
      // Filling the top of the exponent spoils only zero. Taking that off is lost on all others.
      constexpr uint32_t kFilling = 0x70007000;
      return __hsub2(as_pair<Half>(mask_and_set<0x0ff00ff0, kFilling>(moved(4))),
                     as_pair<Half>(kFilling));
    } else {
      return as_pair<Half>(moved(7) & 0x7f807f80);
    }
  }

  uint2 words_;
};

}  // namespace sprat::cuda
