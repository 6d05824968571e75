// Addressing of the portable form, for the pack and unpack routines of all back ends.
#pragma once

#include "abi/sprat.h"
#include "numeric/basics.h"

namespace sprat {

// The zero point of a symmetric int4 weight.
constexpr uint8_t kInt4Midpoint = 8;

// Whether this is dense int4 with 16-bit scales, and takes its activations unrounded.
SPRAT_INLINE bool is_w4a16(const SpratWeight& weight) {
  const int64_t group = weight.group_size;
  return weight.element == SPRAT_INT4 && weight.input_element == SPRAT_NONE && !weight.sparse &&
         (weight.scale_element == SPRAT_FP16 || weight.scale_element == SPRAT_BF16) &&
         (group == 0 || group == 32 || group == 64 || group == 128 || group == 256);
}

// Groups needed to cover `columns` inputs.
SPRAT_INLINE int64_t group_count(const SpratWeight& weight, int64_t columns) {
  return weight.group_size ? ceil_div(columns, weight.group_size) : 1;
}

SPRAT_INLINE int64_t stored_row_bytes(const SpratWeight& weight) { return ceil_div(weight.k, 2); }

// The codes of columns 2 * pair and 2 * pair + 1, in the low and high nibble. Zero past the edges.
SPRAT_INLINE uint32_t stored_pair(const SpratWeight& weight, const SpratStored& stored,
                                  int64_t channel, int64_t pair) {
  const int64_t row_bytes = stored_row_bytes(weight);
  if (channel >= weight.n || pair >= row_bytes) return 0;
  return static_cast<const uint8_t*>(stored.codes)[channel * row_bytes + pair];
}

// A packed word holds four pairs, each split over the word's halves, so that one mask yields two
// 16-bit lanes.
SPRAT_INLINE uint32_t pair_into_word(uint32_t pair, int slot) {
  return ((pair & 15) | (pair >> 4) << 16) << 4 * slot;
}

SPRAT_INLINE uint8_t pair_from_word(uint32_t word, int slot) {
  word >>= 4 * slot;
  return (word & 15) | (word >> 12 & 0xf0);
}

// One group's 16-bit scales for `Channels` channels, then their zero points if there are any.
template <int Channels>
struct GroupRecord {
  static constexpr int kZerosOffset = 2 * Channels;

  SPRAT_INLINE static constexpr int bytes(bool zero_point) {
    return (zero_point ? 3 : 2) * Channels;
  }

  // Padding gets a scale of zero, so that its codes do not matter.
  SPRAT_INLINE static void pack(const SpratWeight& weight, const SpratStored& from, int64_t channel,
                                int64_t group, uint8_t* record) {
    const int64_t groups = group_count(weight, weight.k), at = channel * groups + group;
    const bool real = channel < weight.n && group < groups;
    const int slot = channel % Channels;
    reinterpret_cast<uint16_t*>(record)[slot] = real ? static_cast<uint16_t*>(from.scales)[at] : 0;
    if (weight.zero_point) {
      record[kZerosOffset + slot] = real ? static_cast<uint8_t*>(from.zeros)[at] : 0;
    }
  }

  SPRAT_INLINE static void unpack(const SpratWeight& weight, const uint8_t* record, int64_t channel,
                                  int64_t group, const SpratStored& to) {
    const int64_t at = channel * group_count(weight, weight.k) + group;
    const int slot = channel % Channels;
    static_cast<uint16_t*>(to.scales)[at] = reinterpret_cast<const uint16_t*>(record)[slot];
    if (weight.zero_point) static_cast<uint8_t*>(to.zeros)[at] = record[kZerosOffset + slot];
  }
};

}  // namespace sprat
