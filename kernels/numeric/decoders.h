// Decoders for back ends whose lanes each take eight codes of one channel at a time: a row.
//
// `Lanes` gives the vector types, and makes the operand of one step of a multiply from the values
// of its inputs. A row gives its bits with `word(index)`. A group gives each lane's byte with
// `zeros()` or `scales()`. The CUDA back ends decode pairs of 16-bit floats instead, which only
// they have.
#pragma once

#include "numeric/dequantize.h"

namespace sprat {

template <class Scalar, int Count>
struct VectorOf {
  typedef Scalar type __attribute__((vector_size(Count * sizeof(Scalar))));
};

template <class Vector>
SPRAT_INLINE Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

// Codes are a little-endian stream of bits, as stored, except that eight four-bit ones may be dealt
// so that one mask yields neighbours: two in 16-bit lanes, or four in bytes.
SPRAT_INLINE constexpr int nibble_bit(int input, bool to_bytes) {
  return to_bytes ? input % 4 * 8 + input / 4 * 4 : input % 2 * 16 + input / 2 * 4;
}

template <bool Pack>
SPRAT_INLINE uint32_t deal_nibbles(uint32_t word, bool to_bytes) {
  uint32_t dealt = 0;
  for (int input = 0; input < kRowInputs; ++input) {
    const int stored = 4 * input, packed = nibble_bit(input, to_bytes);
    dealt |= (word >> (Pack ? stored : packed) & 15) << (Pack ? packed : stored);
  }
  return dealt;
}

template <class LanesType, int Bits>
struct DecoderBase {
  using Lanes = LanesType;
  using Words = typename Lanes::Words;
  static constexpr int kBits = Bits;
  static constexpr float kInputFactor = 1;  // What inputs must be multiplied by.
  static constexpr int kOffset = 0;         // How much too large each integer weight comes out.
  static constexpr float kScaleFactor = 1;  // What group scales must be multiplied by.

  SPRAT_INLINE void load_group(const SpratWeight&, const auto& /*group*/) {}
  SPRAT_INLINE Words zero_code() const { return Words{}; }
};

// code - zero.
template <class Lanes, int Bits>
struct Differences : DecoderBase<Lanes, Bits> {
  using Words = typename Lanes::Words;
  static constexpr float kInputFactor = Bits == 4 ? Lanes::kInt4InputFactor : 1;
  Words zeros, int4_zeros;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const auto& group) {
    zeros = weight.quant.zero_point ? group.zeros() : Words{} + midpoint(Bits);
    int4_zeros = Lanes::int4_zeros(zeros);
  }

  SPRAT_INLINE auto zero_code() const { return zeros; }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    if constexpr (Bits == 4) return Lanes::int4_operand(row.word(0), int4_zeros, step);
    const auto difference = [&](int input) {
      const auto code = row.word(input * Bits / 32) >> input * Bits % 32 & ((1 << Bits) - 1);
      return __builtin_convertvector(typename Lanes::Ints(code - zeros), typename Lanes::Floats);
    };
    return Lanes::operand(difference, step);
  }
};

// Any float of this many bits, but bf16.
template <class Lanes, int Bits>
struct NarrowFloats : DecoderBase<Lanes, Bits> {
  FloatFields fields;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const auto&) {
    fields = fields_of(weight.quant.element);
  }

  SPRAT_INLINE auto value(const auto& row, int input) const {
    const int first = input * Bits, end = first + Bits, word = (end - 1) / 32;
    auto top = row.word(word) << (32 * (word + 1) - end);
    if (first / 32 != word) top |= row.word(0) >> (end - 32);
    return Lanes::widen(top, fields);
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Lanes::operand([&](int input) { return value(row, input); }, step);
  }
};

template <class Lanes>
struct Bf16Floats : DecoderBase<Lanes, 16> {
  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto value = [&](int input) {
      const auto pair = row.word(input / 2);
      return typename Lanes::Floats(input % 2 ? pair & 0xffff0000 : pair << 16);
    };
    return Lanes::operand(value, step);
  }
};

// Codes as unsigned bytes, for integer inputs.
template <class Lanes, int Bits>
struct Bytes : DecoderBase<Lanes, Bits> {
  static constexpr int kOffset = midpoint(Bits);

  SPRAT_INLINE auto zero_code() const { return typename Lanes::Words{} + kOffset; }

  SPRAT_INLINE static auto quad(const auto& row, int index) {
    return Bits == 8 ? row.word(index) : row.word(0) >> 4 * index & 0x0f0f0f0f;
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Lanes::operand([&](int index) { return quad(row, index); }, step);
  }
};

// int4 to a byte by a group's scale, in 16-bit fixed point.
template <class Lanes>
struct TwoLevelBytes : Bytes<Lanes, 4> {
  using Words = typename Lanes::Words;
  using Shorts = typename VectorOf<uint16_t, sizeof(Words) / 2>::type;
  static constexpr int kOffset = 128;
  Shorts steps, offsets;

  SPRAT_INLINE void load_group(const SpratWeight&, const auto& group) {
    const Words scales = group.scales() & 0xffff;
    steps = Shorts(scales | scales << 16) << (8 - kGroupScaleFractionBits);
    offsets = uint16_t(256 * kOffset + 128) - steps * uint16_t(midpoint(4));
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto scaled = [&](int index) {
      const Shorts codes = Shorts(this->quad(row, index));
      return Words(((codes & 15) * steps + offsets) >> 8 |
                   (((codes >> 8) * steps + offsets) & 0xff00));
    };
    return Lanes::operand(scaled, step);
  }
};

}  // namespace sprat
