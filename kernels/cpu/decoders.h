// Decoders: one vector of channels' codes in a row, as the operands of some instruction-set traits.
//
// Each is made for one group, from the weight and its place in the group's record.
#pragma once

#include <type_traits>

#include "cpu/lanes.h"

namespace sprat::cpu {

template <class IsaType, int Bits>
struct DecoderBase {
  using Isa = IsaType;
  using Words = typename Isa::Words;
  static constexpr int kBits = Bits;
  static constexpr float kInputFactor = 1;  // What inputs must be multiplied by.
  static constexpr int kOffset = 0;         // How much too large each integer weight comes out.

  template <class Scalar>
  SPRAT_INLINE static Words load_widened(const uint8_t* array, int channel) {
    Words words;
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      words[lane] = reinterpret_cast<const Scalar*>(array)[channel + lane];
    }
    return words;
  }

  // Word 0 or 1 of the eight codes' bits.
  SPRAT_INLINE static Words stream(const uint8_t* row, int channel, int word) {
    if (word == 0 || Bits == 8)
      return load_vector<Words>(row + word * kRowWordsBytes + 4 * channel);
    return load_widened<std::conditional_t<Bits == 5, uint8_t, uint16_t>>(row + kRowWordsBytes,
                                                                          channel);
  }

  SPRAT_INLINE static Words zeros_of(const SpratWeight& weight, const uint8_t* record,
                                     int channel) {
    if (!weight.zero_point) return Words{} + midpoint(Bits);
    return load_widened<uint8_t>(record + Record::kZerosOffset, channel);
  }
};

// code - zero.
template <class Isa>
struct Int4Differences : DecoderBase<Isa, 4> {
  static constexpr float kInputFactor = Isa::kInt4InputFactor;
  typename Isa::Words zeros;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const uint8_t* record, int channel) {
    zeros = Isa::int4_zeros(this->zeros_of(weight, record, channel));
  }

  SPRAT_INLINE auto operand(const uint8_t* row, int channel, int step) const {
    return Isa::int4_operand(this->stream(row, channel, 0), zeros, step);
  }
};

template <class Isa>
struct Int8Differences : DecoderBase<Isa, 8> {
  typename Isa::Words zeros;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const uint8_t* record, int channel) {
    zeros = this->zeros_of(weight, record, channel);
  }

  SPRAT_INLINE auto operand(const uint8_t* row, int channel, int step) const {
    const auto difference = [&](int input) {
      const auto code = this->stream(row, channel, input / 4) >> input % 4 * 8 & 255;
      return __builtin_convertvector(typename Isa::Ints(code - zeros), typename Isa::Floats);
    };
    return Isa::operand(difference, step);
  }
};

// Any float of this many bits.
template <class Isa, int Bits>
struct NarrowFloats : DecoderBase<Isa, Bits> {
  FloatFields fields;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const uint8_t*, int) {
    fields = fields_of(weight.element);
  }

  SPRAT_INLINE auto operand(const uint8_t* row, int channel, int step) const {
    const auto value = [&](int input) {
      const int first = input * Bits, end = first + Bits, word = (end - 1) / 32;
      auto top = this->stream(row, channel, word) << (32 * (word + 1) - end);
      if (first / 32 != word) top |= this->stream(row, channel, 0) >> (end - 32);
      return narrow_to_float<typename Isa::Floats>(top, fields);
    };
    return Isa::operand(value, step);
  }
};

// Codes as unsigned bytes, for integer inputs.
template <class Isa, int Bits>
struct Bytes : DecoderBase<Isa, Bits> {
  static constexpr int kOffset = midpoint(Bits);

  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t*, int) {}

  SPRAT_INLINE auto quad(const uint8_t* row, int channel, int index) const {
    if constexpr (Bits == 8) return this->stream(row, channel, index);
    return this->stream(row, channel, 0) >> 4 * index & 0x0f0f0f0f;
  }

  SPRAT_INLINE auto operand(const uint8_t* row, int channel, int step) const {
    return Isa::operand([&](int index) { return quad(row, channel, index); }, step);
  }
};

// int4 to a byte by a group's scale, in 16-bit fixed point.
template <class Isa>
struct TwoLevelBytes : Bytes<Isa, 4> {
  using Words = typename Isa::Words;
  using Shorts = typename VectorOf<uint16_t, 2 * Isa::kLanes>::type;
  static constexpr int kOffset = 128;
  Shorts steps, offsets;

  SPRAT_INLINE void load_group(const SpratWeight&, const uint8_t* record, int channel) {
    const Words scales = this->template load_widened<int8_t>(record, channel) & 0xffff;
    steps = Shorts(scales | scales << 16) << (8 - kGroupScaleFractionBits);
    offsets = uint16_t(256 * kOffset + 128) - steps * uint16_t(midpoint(4));
  }

  SPRAT_INLINE auto operand(const uint8_t* row, int channel, int step) const {
    const auto scaled = [&](int index) {
      const Shorts codes = Shorts(this->quad(row, channel, index));
      return Words(((codes & 15) * steps + offsets) >> 8 |
                   (((codes >> 8) * steps + offsets) & 0xff00));
    };
    return Isa::operand(scaled, step);
  }
};

}  // namespace sprat::cpu
