// Where each bit of a weight lies among its lane's words. The places are chosen to make decoding
// short, and the decoders and the packer both follow this file.
//
// A lane's 32 weights fill the registers of a chunk's A operands: 16 of two weights for 16-bit
// inputs, or 8 of four for 8-bit ones. Even registers are of the even channel. A sparse
// chunk has half as many, and its inputs are counted among those that are kept.
#pragma once

#include "cuda/common/layout.h"

namespace sprat::cuda {

struct BitPlace {
  int word, bit;
};

// Six-bit floats lie two pairs to a word, with the gap between sign and exponent that E3M2 needs
// in bf16. That leaves the low nibbles of each half, and those of three words make up a fourth.
constexpr int kGatheredWord = -1;

// Of the first weight of a register; the second's are 16 bits further round the word.
struct FloatPlaces {
  BitPlace magnitude, sign;

  SPRAT_INLINE static constexpr FloatPlaces of(int bits, int reg) {
    if (bits == 5) return {{reg / 4, reg % 4 * 4}, {4, reg}};
    const int word = reg % 8 < 6 ? reg / 8 * 3 + reg % 8 / 2 : kGatheredWord, turn = reg % 2 * 5;
    return {{word, 5 + turn}, {word, 15 + turn}};
  }
};

SPRAT_INLINE BitPlace place_for_halves(int bits, int reg, int slot, int bit) {
  if (bits != 5 && bits != 6) return {reg * bits / 16, reg * bits % 16 + 16 * slot + bit};
  const FloatPlaces places = FloatPlaces::of(bits, reg);
  const BitPlace field = bit == bits - 1 ? places.sign : places.magnitude;
  const int at = (field.bit + (bit == bits - 1 ? 0 : bit) + 16 * slot) % 32;
  if (field.word != kGatheredWord) return {field.word, at};
  return {reg / 8 * 3 + at % 16 / 4 - 1, at / 16 * 16 + at % 4};
}

// Four-bit weights of the two steps share bytes, so the words are also an int4 multiply's operand.
SPRAT_INLINE BitPlace place_for_bytes(int bits, int reg, int slot, int bit) {
  return bits == 8 ? BitPlace{reg, 8 * slot + bit}
                   : BitPlace{reg % 4, 8 * slot + reg / 4 * 4 + bit};
}

// Among the words of a whole fragment.
SPRAT_INLINE BitPlace place_in_fragment(ChunkShape chunk, int bits, bool byte_inputs, int channel,
                                        int input, int bit) {
  const int shift = byte_inputs ? 2 : 1, slot = input & ((1 << shift) - 1), run = input >> shift;
  const int lane = channel / 2 * 4 + run % 4, reg = run / 4 * 2 + channel % 2;
  const BitPlace place =
      byte_inputs ? place_for_bytes(bits, reg, slot, bit) : place_for_halves(bits, reg, slot, bit);
  return {chunk.word_index(place.word, lane), place.bit};
}

// The nibble of one of a chunk's 16 quads, where the sparse instructions look for it.
SPRAT_INLINE BitPlace place_of_positions(ChunkShape chunk, bool byte_inputs, int channel,
                                         int quad) {
  const int lane = channel / 2 * 4 + (byte_inputs ? quad / 8 * 2 + channel % 2 : quad / 4);
  const int nibble = byte_inputs ? quad % 8 : channel % 2 * 4 + quad % 4;
  return {chunk.word_index(chunk.lane_words - 1, lane), 4 * nibble};
}

// Whether the tensor cores get an integer's code as it lies, so that it must be two's complement.
SPRAT_INLINE bool packs_signed(const SpratWeight& weight) {
  return is_integer(weight.element) && weight.scale_element == SPRAT_NONE;
}

}  // namespace sprat::cuda
