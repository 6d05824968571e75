// The packed form of the `rocm` back end.
//
// Channels go in panels of 128, and a panel is a run of K tiles of 128 inputs. A K tile is 8
// fragments of 16 channels. Of a fragment, lane l has channel l % 16, and of every 32 inputs the
// row of eight from l / 16 * 8. Its words are those four rows' codes as one stream, then their
// positions if it is sparse. The group records of all panels follow the codes of all panels, and
// channel scales come last.
#pragma once

#include "numeric/decoders.h"

namespace sprat::rocm {

constexpr int kWaveLanes = 64;
constexpr int kPanelChannels = 128;
constexpr int kTileK = 128;
constexpr int kFragmentSide = 16;  // Channels, or tokens.
constexpr int kPanelFragments = kPanelChannels / kFragmentSide;
constexpr int kRunInputs = 32;  // One row from each lane of a channel.
constexpr int kTileRuns = kTileK / kRunInputs;

using Record = GroupRecord<kPanelChannels>;

struct FragmentShape {
  int bits;
  bool sparse;

  SPRAT_INLINE constexpr int row_bytes() const { return bits >> sparse; }
  SPRAT_INLINE constexpr int code_words() const { return row_bytes(); }
  SPRAT_INLINE constexpr int words() const { return code_words() + sparse; }
  SPRAT_INLINE constexpr int bytes() const { return 4 * words() * kWaveLanes; }

  // It is planes of up to four words a lane, each of which is one load.
  SPRAT_INLINE constexpr int plane_words(int word) const {
    return at_most(words() - word / 4 * 4, 4);
  }
  SPRAT_INLINE constexpr int word_offset(int word, int lane) const {
    return 4 * (word / 4 * 4 * kWaveLanes + lane * plane_words(word) + word % 4);
  }
};

struct Layout {
  FragmentShape fragment;
  int panels, k_tiles, groups, record_bytes;
  int64_t channel_scale_bytes;

  SPRAT_INLINE explicit Layout(const SpratWeight& weight)
      : fragment{bits_of(weight.quant.element), bool(weight.quant.sparse)},
        panels(ceil_div(weight.n, kPanelChannels)),
        k_tiles(ceil_div(weight.k, kTileK)),
        groups(group_count(weight, round_up(weight.k, kTileK))),
        record_bytes(Record::bytes(weight)),
        channel_scale_bytes(has_channel_scales(weight) ? panels * int64_t{kPanelChannels} * 4 : 0) {
  }

  // Of the fragment that holds this channel.
  SPRAT_INLINE int64_t fragment_offset(int channel, int k_tile) const {
    const int64_t k_tiles_before = int64_t{channel / kPanelChannels} * k_tiles + k_tile;
    const int within = channel % kPanelChannels / kFragmentSide;
    return (k_tiles_before * kPanelFragments + within) * fragment.bytes();
  }
  SPRAT_INLINE int64_t record_offset(int panel, int group) const {
    return fragment_offset(panels * kPanelChannels, 0) +
           (int64_t{panel} * groups + group) * record_bytes;
  }
  SPRAT_INLINE int64_t channel_scales_offset() const { return record_offset(panels, 0); }
  SPRAT_INLINE int64_t bytes() const { return channel_scales_offset() + channel_scale_bytes; }
};

}  // namespace sprat::rocm
