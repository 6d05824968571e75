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

// Floats lie two or three pairs to a word, with the gap between sign and exponent that bf16 needs
// (of those with six bits, for E3M2). The bits left over are gathered into a word for other pairs.
constexpr int kGatheredWord = -1;

// Of the first weight of a register; the second's are 16 bits further round the word.
struct FloatPlaces {
  BitPlace magnitude, sign;

  SPRAT_INLINE static constexpr FloatPlaces of(int bits, int reg) {
    if (bits == 5) return {{reg / 4, reg % 4 * 4}, {4, reg}};
    if (bits == 8) return in_word(reg % 2 ? kGatheredWord : reg / 2, 4, 0);
    if (bits == 4) return in_word(reg % 4 == 3 ? kGatheredWord : reg / 4, 6, reg % 4 % 3 * 3);
    const int word = reg % 8 < 6 ? reg / 8 * 3 + reg % 8 / 2 : kGatheredWord;
    return in_word(word, 5, reg % 2 * 5);
  }

  SPRAT_INLINE static constexpr FloatPlaces in_word(int word, int lowest_bit, int turn) {
    return {{word, lowest_bit + turn}, {word, 15 + turn}};
  }
};

// Where a bit of a gathered word's low half comes from.
SPRAT_INLINE constexpr BitPlace before_gathering(int bits, int reg, int bit) {
  if (bits == 4) return {reg / 4, bit < 8 ? bit - 3 : bit == 8 ? 0 : 1};
  if (bits == 8) return {reg / 2, bit / 4 == 2 ? bit + 4 : bit - 4};
  return {reg / 8 * 3 + bit / 4 - 1, bit % 4};
}

// Each byte of three words starts with two codes. Their last two bits make a fourth such word.
SPRAT_INLINE constexpr BitPlace place_of_int3(int reg, int slot, int bit) {
  const int byte = 16 * slot + reg % 4 / 2 * 8, within = reg % 2 * 3 + bit;
  return reg < 12 ? BitPlace{reg / 4, byte + within} : BitPlace{within / 2, byte + 6 + within % 2};
}

SPRAT_INLINE constexpr BitPlace place_for_halves(int element, int reg, int slot, int bit) {
  const int bits = bits_of(element);
  if (element == SPRAT_INT3) return place_of_int3(reg, slot, bit);
  if (has_value_table(element)) return {reg / 4, reg % 4 * 8 + slot * 4 + bit};
  if (is_integer(element) || is_half(element))
    return {reg * bits / 16, reg * bits % 16 + 16 * slot + bit};
  const FloatPlaces places = FloatPlaces::of(bits, reg);
  const BitPlace field = bit == bits - 1 ? places.sign : places.magnitude;
  const int at = (field.bit + (bit == bits - 1 ? 0 : bit) + 16 * slot) % 32;
  if (field.word != kGatheredWord) return {field.word, at};
  const BitPlace source = before_gathering(bits, reg, at % 16);
  return {source.word, at / 16 * 16 + source.bit};
}

SPRAT_INLINE constexpr bool has_bits_apart(int element) {
  return element == SPRAT_INT3 || (fields_of(element).exponent && !is_half(element));
}

// Four-bit weights of the two steps share bytes, so the words are also an int4 multiply's operand.
SPRAT_INLINE constexpr BitPlace place_for_bytes(int bits, int reg, int slot, int bit) {
  return bits == 8 ? BitPlace{reg, 8 * slot + bit}
                   : BitPlace{reg % 4, 8 * slot + reg / 4 * 4 + bit};
}

// The nibble of one of a chunk's 16 quads, where the sparse instructions look for it.
SPRAT_INLINE BitPlace place_of_positions(ChunkShape chunk, bool byte_inputs, int channel,
                                         int quad) {
  const int lane = channel / 2 * 4 + (byte_inputs ? quad / 8 * 2 + channel % 2 : quad / 4);
  const int nibble = byte_inputs ? quad % 8 : channel % 2 * 4 + quad % 4;
  return {chunk.word_index(chunk.lane_words - 1, lane), 4 * nibble};
}

// How a stored code changes as it is packed.
class Recoding {
 public:
  SPRAT_INLINE explicit Recoding(const SpratWeight& weight) {
    if (!is_integer(weight.quant.element)) return;
    // The tensor cores then get it as it lies, so it must be two's complement.
    if (!weight.quant.group_scale.element) flip_ = midpoint(bits_of(weight.quant.element));
    is_zigzag_ = is_fp8(weight.activation.element);
  }

  // Zigzag counts 0, -1, 1, -2 and so on, which is all but a sign and a size.
  SPRAT_INLINE uint32_t packed(uint32_t code, bool may_zigzag) const {
    if (!may_zigzag || !is_zigzag_) return code ^ flip_;
    return code < 8 ? 15 - 2 * code : 2 * code - 16;
  }
  SPRAT_INLINE uint32_t stored(uint32_t code, bool may_zigzag) const {
    if (!may_zigzag || !is_zigzag_) return code ^ flip_;
    return code % 2 ? 7 - code / 2 : 8 + code / 2;
  }

 private:
  uint32_t flip_ = 0;
  bool is_zigzag_ = false;
};

}  // namespace sprat::cuda
