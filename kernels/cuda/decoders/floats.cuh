// The decoder of five- and six-bit floats, for 16-bit inputs.
//
// A code's exponent goes to the bottom of the wider exponent, which is right for subnormals too,
// but for a power of two. In fp16 the epilogue undoes that. In bf16 the products would underflow.
#pragma once

#include "cuda/common/lane_words.h"
#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

template <class Half, int Element>
class FloatDecoder : public DecoderDefaults<Atom<Half::kElement>, bits_of(Element)> {
  static constexpr int kBits = bits_of(Element);
  static constexpr int kShortfall = fields_of(Half::kElement).bias() - fields_of(Element).bias();
  static constexpr int kLowestBit =
      fields_of(Half::kElement).mantissa - fields_of(Element).mantissa;
  static constexpr uint32_t kMagnitudes = (midpoint(kBits) - 1 << kLowestBit) * 0x10001;
  static constexpr uint32_t kSigns = 0x80008000;

 public:
  static constexpr float kSumFactor = 1 << (Half::kIsBf16 ? 0 : kShortfall);

  static bool takes(const Gemm& gemm) {
    return gemm.element == Element && gemm.input_element == Half::kElement;
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t (&words)[kBits], int reg) const {
    const FloatPlaces places = FloatPlaces::of(kBits, reg);
    const uint32_t pair = (moved(words, reg, places.magnitude, kLowestBit) & kMagnitudes) |
                          (moved(words, reg, places.sign, 15) & kSigns);
    if constexpr (Half::kIsBf16) {
      constexpr uint32_t kFactors = Half::power_of_two(kShortfall) * 0x10001;
      return pair_bits(__hmul2(as_pair<Half>(pair), as_pair<Half>(kFactors)));
    } else {
      return pair;
    }
  }

 private:
  // The word that holds `from`, rotated to bring that to bit `to`.
  SPRAT_DEVICE static uint32_t moved(const uint32_t (&words)[kBits], int reg, BitPlace from,
                                     int to) {
    const uint32_t* three = words + reg / 8 * 3;
    const uint32_t word = from.word != kGatheredWord
                              ? words[from.word]
                              : select_bits(0x00f000f0, three[0] << 4,
                                            select_bits(0x0f000f00, three[1] << 8, three[2] << 12));
    // A plain shift where nothing wraps round, since it can run on either of two pipes.
    if (to >= from.bit) return word << (to - from.bit);
    return __funnelshift_r(word, word, from.bit - to);
  }
};

}  // namespace sprat::cuda
