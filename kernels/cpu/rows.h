// One vector of channels' codes in a row, as the words of a dense stream of bits.
#pragma once

#include <type_traits>

#include "cpu/lanes.h"

namespace sprat::cpu {

template <class Words, class Scalar>
SPRAT_INLINE Words load_widened(const uint8_t* array, int channel) {
  if constexpr (sizeof(Scalar) == 4) return load_vector<Words>(array + 4 * channel);
  Words words;
  for (unsigned lane = 0; lane < sizeof(Words) / 4; ++lane) {
    words[lane] = reinterpret_cast<const Scalar*>(array)[channel + lane];
  }
  return words;
}

template <class Words, RowShape kShape>
SPRAT_INLINE Words load_plane(const uint8_t* row, int channel, int word) {
  const uint8_t* plane = row + 4 * word * kStripChannels;
  if constexpr (kShape.code_bytes() == 3) {
    return load_widened<Words, uint16_t>(plane, channel) |
           load_widened<Words, uint8_t>(plane + 2 * kStripChannels, channel) << 16;
  }
  const int width = kShape.plane_width(4 * word);
  return width == 4   ? load_widened<Words, uint32_t>(plane, channel)
         : width == 2 ? load_widened<Words, uint16_t>(plane, channel)
                      : load_widened<Words, uint8_t>(plane, channel);
}

// Read as it is used, which costs no registers.
template <class Words, int Bits>
struct DenseRow {
  static constexpr RowShape kShape{Bits, false};
  const uint8_t* row;
  int channel;

  SPRAT_INLINE void load(const uint8_t* its_row, int its_channel, Words) {
    row = its_row, channel = its_channel;
  }
  SPRAT_INLINE Words word(int index) const {
    return load_plane<Words, kShape>(row, channel, index);
  }
};

// Expanded as it is loaded. The inputs that were pruned get `zero`, the code that means nothing.
template <class Words, int Bits>
struct SparseRow {
  static constexpr RowShape kShape{Bits, true};
  Words words[Bits / 4];

  SPRAT_INLINE void load(const uint8_t* row, int channel, Words zero) {
    constexpr uint32_t kMask = (1 << Bits) - 1;
    const Words positions = load_widened<Words, uint8_t>(row + kShape.positions_offset(), channel);
    for (Words& word : words) word = zero * (~0u / kMask);
    SPRAT_UNROLL for (int kept = 0; kept < 4; ++kept) {
      const Words stream = load_plane<Words, kShape>(row, channel, kept * Bits / 32);
      const Words change = (stream >> kept * Bits % 32 & kMask) ^ zero;
      const Words position = positions >> 2 * kept & 3;
      const int quad = kept / 2;
      if constexpr (Bits == 4) {
        static_assert(nibble_bit(1, false) == 16 && nibble_bit(2, false) == 4 &&
                      nibble_bit(4, false) == 8);
        words[0] ^= change << 8 * quad << ((position << 4 | position << 1) & 20);
      } else if constexpr (Bits == 8) {
        words[quad] ^= change << (position << 3);
      } else {
        const Words placed = change << (position << 4 & 16), late = Words(position > 1);
        words[2 * quad] ^= placed & ~late;
        words[2 * quad + 1] ^= placed & late;
      }
    }
  }
  SPRAT_INLINE Words word(int index) const { return words[index]; }
};

template <class Words, int Bits, bool Sparse>
using Row = std::conditional_t<Sparse, SparseRow<Words, Bits>, DenseRow<Words, Bits>>;

// One vector of channels' part of a group's record.
template <class Words>
struct Group {
  const uint8_t* record;
  int channel;

  SPRAT_INLINE Words zeros() const {
    return load_widened<Words, uint8_t>(record + Record::kZerosOffset, channel);
  }
  SPRAT_INLINE Words scales() const { return load_widened<Words, int8_t>(record, channel); }
};

}  // namespace sprat::cpu
