// Decoders: from a row of one vector of channels to the operands of some instruction-set traits.
//
// Each is loaded for one group, from the weight and its place in the group's record.
#pragma once

#include "cpu/rows.h"

namespace sprat::cpu {

template <class IsaType, int Bits, bool Sparse>
struct DecoderBase {
  using Isa = IsaType;
  using Words = typename Isa::Words;
  using Row = cpu::Row<Words, Bits, Sparse>;
  static constexpr float kInputFactor = 1;  // What inputs must be multiplied by.
  static constexpr int kOffset = 0;         // How much too large each integer weight comes out.

  SPRAT_INLINE Words zero_code() const { return Words{}; }

  SPRAT_INLINE static Words zeros_of(const SpratWeight& weight, const uint8_t* record,
                                     int channel) {
    if (!weight.zero_point) return Words{} + midpoint(Bits);
    return load_widened<Words, uint8_t>(record + Record::kZerosOffset, channel);
  }
};

// code - zero.
template <class Isa, int Bits, bool Sparse>
struct Differences : DecoderBase<Isa, Bits, Sparse> {
  static constexpr float kInputFactor = Bits == 4 ? Isa::kInt4InputFactor : 1;
  typename Isa::Words zeros, int4_zeros;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const uint8_t* record, int channel) {
    zeros = this->zeros_of(weight, record, channel);
    int4_zeros = Isa::int4_zeros(zeros);
  }

  SPRAT_INLINE auto zero_code() const { return zeros; }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    if constexpr (Bits == 4) return Isa::int4_operand(row.word(0), int4_zeros, step);
    const auto difference = [&](int input) {
      const auto code = row.word(input / 4) >> input % 4 * 8 & 255;
      return __builtin_convertvector(typename Isa::Ints(code - zeros), typename Isa::Floats);
    };
    return Isa::operand(difference, step);
  }
};

// Any float of this many bits, but bf16.
template <class Isa, int Bits, bool Sparse>
struct NarrowFloats : DecoderBase<Isa, Bits, Sparse> {
  FloatFields fields;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const uint8_t*, int) {
    fields = fields_of(weight.element);
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto value = [&](int input) {
      const int first = input * Bits, end = first + Bits, word = (end - 1) / 32;
      auto top = row.word(word) << (32 * (word + 1) - end);
      if (first / 32 != word) top |= row.word(0) >> (end - 32);
      return narrow_to_float<typename Isa::Floats>(top, fields);
    };
    return Isa::operand(value, step);
  }
};

template <class Isa>
struct E2m1Floats : DecoderBase<Isa, 4, false> {
  static constexpr float kInputFactor = Isa::kE2m1InputFactor;

  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t*, int) {}

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Isa::e2m1_operand(row.word(0), step);
  }
};

template <class Isa>
struct SparseBf16 : DecoderBase<Isa, 16, true> {
  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t*, int) {}

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto value = [&](int input) {
      const auto pair = row.word(input / 2);
      return typename Isa::Floats(input % 2 ? pair & 0xffff0000 : pair << 16);
    };
    return Isa::operand(value, step);
  }
};

// Codes as unsigned bytes, for integer inputs.
template <class Isa, int Bits, bool Sparse>
struct Bytes : DecoderBase<Isa, Bits, Sparse> {
  static constexpr int kOffset = midpoint(Bits);

  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t*, int) {}

  SPRAT_INLINE auto zero_code() const { return typename Isa::Words{} + kOffset; }

  SPRAT_INLINE static auto quad(const auto& row, int index) {
    return Bits == 8 ? row.word(index) : row.word(0) >> 4 * index & 0x0f0f0f0f;
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Isa::operand([&](int index) { return quad(row, index); }, step);
  }
};

// int4 to a byte by a group's scale, in 16-bit fixed point.
template <class Isa>
struct TwoLevelBytes : Bytes<Isa, 4, false> {
  using Words = typename Isa::Words;
  using Shorts = typename VectorOf<uint16_t, 2 * Isa::kLanes>::type;
  static constexpr int kOffset = 128;
  Shorts steps, offsets;

  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t* record, int channel) {
    const Words scales = load_widened<Words, int8_t>(record, channel) & 0xffff;
    steps = Shorts(scales | scales << 16) << (8 - kGroupScaleFractionBits);
    offsets = uint16_t(256 * kOffset + 128) - steps * uint16_t(midpoint(4));
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto scaled = [&](int index) {
      const Shorts codes = Shorts(this->quad(row, index));
      return Words(((codes & 15) * steps + offsets) >> 8 |
                   (((codes >> 8) * steps + offsets) & 0xff00));
    };
    return Isa::operand(scaled, step);
  }
};

}  // namespace sprat::cpu
