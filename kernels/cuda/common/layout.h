// The packed form of the CUDA back ends. One copy serves mma.sync and wgmma, at every batch size.
//
// Channels go in panels of 128, and a panel is a run of chunks of 64 inputs, two to a K tile. A
// chunk is 8 fragments of 16 channels, and a fragment gives each of a warp's 32 lanes a few words:
// its share of the A operands, as lane_words.h arranges them. Operand rows r and r + 8 are channels
// 2r and 2r + 1, so that a lane's scales and outputs are adjacent in memory. The group records of
// all panels follow the codes of all panels, and the channel scales come last.
#pragma once

#include "numeric/stored.h"

namespace sprat::cuda {

constexpr int kPanelChannels = 128;
constexpr int kStripChannels = 64;
constexpr int kFragmentChannels = 16;
constexpr int kTileK = 128;
constexpr int kChunkInputs = 64;
constexpr int kSmallestGroup = 32;
constexpr int kWarpThreads = 32;

// The sizes of a chunk's parts, from the words that a lane has of a fragment.
struct ChunkShape {
  int lane_words;
  // Each word of all lanes is 8 rows of 16 bytes, as wgmma reads operand B. Even channels are
  // first.
  bool in_matrices = false;

  SPRAT_INLINE constexpr int fragment_bytes() const { return 4 * lane_words * kWarpThreads; }
  SPRAT_INLINE constexpr int strip_bytes() const {
    return kStripChannels / kFragmentChannels * fragment_bytes();
  }
  SPRAT_INLINE constexpr int bytes() const { return 2 * strip_bytes(); }
  SPRAT_INLINE constexpr int k_tile_bytes() const { return 2 * bytes(); }

  // A fragment is planes of 4, 2 or 1 words a lane, so that each is one load without conflicts.
  SPRAT_INLINE constexpr int plane_words(int word) const {
    const int left = lane_words - word / 4 * 4;
    return left >= 4 ? 4 : left >= 2 && word % 4 < 2 ? 2 : 1;
  }
  SPRAT_INLINE constexpr int word_index(int word, int lane) const {
    if (in_matrices) return (word % 2 * 4 + word / 2) * kWarpThreads + lane;
    const int width = plane_words(word), within = word & (width - 1);
    return (word - within) * kWarpThreads + lane * width + within;
  }
};

using Record = GroupRecord<kPanelChannels>;

// Block scales go a chunk to a record, as scale_words.h says, which kernels then treat as one
// group.
SPRAT_INLINE int groups_in_record(const SpratWeight& weight) {
  return has_block_scales(weight) ? kChunkInputs / weight.quant.group_scale.group_k : 1;
}

struct Layout {
  ChunkShape chunk;
  int panels, k_tiles, groups, record_bytes, channel_scale_bytes;

  // A lane has 32 weights of a fragment, and so as many words as a weight has bits. If sparse, it
  // has half of that, and a word of positions.
  SPRAT_INLINE explicit Layout(const SpratWeight& weight)
      : chunk{weight.quant.sparse ? bits_of(weight.quant.element) / 2 + 1
                                  : bits_of(weight.quant.element),
              has_fp8_block_activations(weight)},
        panels(ceil_div(weight.n, kPanelChannels)),
        k_tiles(ceil_div(weight.k, kTileK)),
        groups(group_count(weight, round_up(weight.k, kTileK)) / groups_in_record(weight)),
        record_bytes(Record::bytes(weight) * groups_in_record(weight)),
        channel_scale_bytes(has_channel_scales(weight) || has_block_scales(weight) ? sizeof(float)
                                                                                   : 0) {}

  SPRAT_INLINE int64_t k_tile_offset(int panel, int k_tile) const {
    return (int64_t{panel} * k_tiles + k_tile) * chunk.k_tile_bytes();
  }
  SPRAT_INLINE int64_t chunk_offset(int panel, int number) const {
    return k_tile_offset(panel, 0) + int64_t{number} * chunk.bytes();
  }
  SPRAT_INLINE int64_t record_offset(int panel, int group) const {
    return k_tile_offset(panels, 0) + (int64_t{panel} * groups + group) * record_bytes;
  }
  SPRAT_INLINE int64_t channel_scales_offset() const { return record_offset(panels, 0); }
  SPRAT_INLINE int64_t bytes() const {
    return channel_scales_offset() + int64_t{panels} * kPanelChannels * channel_scale_bytes;
  }
};

// The chunks of a window of whole K tiles, numbered as they lie.
struct ChunkGrid {
  int first_panel, first_chunk, panels, chunks;

  static ChunkGrid of(const SpratSlab& slab) {
    return {int(slab.first_channel / kPanelChannels), int(slab.first_input / kChunkInputs),
            int(ceil_div(slab.channels, kPanelChannels)), int(2 * ceil_div(slab.inputs, kTileK))};
  }
  static ChunkGrid of(const SpratWeight& weight) {
    return of(SpratSlab{0, 0, weight.n, weight.k, nullptr, SPRAT_NONE, true});
  }

  int64_t count() const { return int64_t{panels} * chunks; }
  SPRAT_INLINE int panel(unsigned index) const { return first_panel + index / chunks; }
  SPRAT_INLINE int chunk(unsigned index) const { return first_chunk + index % chunks; }
};

}  // namespace sprat::cuda
