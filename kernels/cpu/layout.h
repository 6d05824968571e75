// The CPU's packed form, which all instruction sets read.
//
// Channels go in strips of 64, one to a vector lane. A strip has a row for every eight inputs, and
// a row has a few bytes of each channel: its codes, then a byte of positions if it is sparse. The
// group records of all strips follow the codes of all strips, and the channel scales come last.
#pragma once

#include "numeric/decoders.h"

namespace sprat::cpu {

constexpr int kStripChannels = 64;
using Record = GroupRecord<kStripChannels>;

// A row is planes of 4, 2 or 1 bytes a channel, so that each is one load.
struct RowShape {
  int bits;
  bool sparse;

  SPRAT_INLINE constexpr int code_bytes() const { return sparse ? bits / 2 : bits; }
  SPRAT_INLINE constexpr int bytes() const { return (code_bytes() + sparse) * kStripChannels; }
  // Of the plane of codes that starts at this byte of a channel.
  SPRAT_INLINE constexpr int plane_width(int byte) const {
    const int left = code_bytes() - byte;
    return left == 3 ? 2 : at_most(left, 4);
  }
  SPRAT_INLINE constexpr int positions_offset() const { return code_bytes() * kStripChannels; }
};

// Whether four-bit codes are dealt for integer multiplies, or else for float ones.
SPRAT_INLINE bool deals_to_bytes(const SpratWeight& weight) {
  return is_integer(token_element(weight));
}

struct Layout {
  int64_t strips, rows, row_bytes, groups, record_bytes, channel_scale_bytes;

  SPRAT_INLINE explicit Layout(const SpratWeight& weight)
      : strips(ceil_div(weight.n, kStripChannels)),
        rows(ceil_div(weight.k, kRowInputs)),
        row_bytes(RowShape{bits_of(weight.quant.element), bool(weight.quant.sparse)}.bytes()),
        groups(group_count(weight, weight.k)),
        record_bytes(Record::bytes(weight)),
        channel_scale_bytes(has_channel_scales(weight) ? weight.n * sizeof(float) : 0) {}

  SPRAT_INLINE int64_t row_offset(int64_t strip, int64_t row) const {
    return (strip * rows + row) * row_bytes;
  }
  SPRAT_INLINE int64_t record_offset(int64_t strip, int64_t group) const {
    return row_offset(strips, 0) + (strip * groups + group) * record_bytes;
  }
  SPRAT_INLINE int64_t channel_scales_offset() const { return record_offset(strips, 0); }
  SPRAT_INLINE int64_t bytes() const { return channel_scales_offset() + channel_scale_bytes; }
};

void pack(const SpratWeight& weight, const SpratStored& from, void* to,
          const SpratContext& context);
void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
            const SpratContext& context);
void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                const SpratContext& context);
void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
             const SpratContext& context);

}  // namespace sprat::cpu
