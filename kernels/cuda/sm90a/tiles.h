// The tiles of the `sm90a` back end, and how a thread block's shared memory is divided.
#pragma once

#include "cuda/common/gemm.h"

namespace sprat::cuda::sm90a {

constexpr int kWarpgroupThreads = 128;
constexpr int kMostStages = 16;
constexpr int kMostSplits = 8;          // The largest portable cluster.
constexpr int kFragmentSumBytes = 512;  // 16 channels x 8 tokens.
constexpr int kBoxRowBytes = 128;       // x is copied in boxes, with this much of each token.
constexpr int kMostSharedBytes = 227 << 10;

// A tile is one panel of channels by some number of tokens.
struct Tile {
  int tokens;
  int warpgroups;  // That multiply, each taking one or two strips. One more warp issues the copies.
  // Thread blocks that may divide a multiprocessor's shared memory. Registers set the most.
  int least_resident, most_resident;
  int batch;  // The most steps in one commit of wgmma.
  // Of the format.
  ChunkShape chunk = {};
  int input_bytes = 0;

  SPRAT_INLINE constexpr Tile with(ChunkShape its_chunk, int its_input_bytes) const {
    return {tokens, warpgroups, least_resident, most_resident, batch, its_chunk, its_input_bytes};
  }

  SPRAT_INLINE constexpr bool is_small() const { return tokens <= 16; }
  SPRAT_INLINE constexpr int strips() const { return kPanelChannels / kStripChannels / warpgroups; }
  SPRAT_INLINE constexpr int consumer_warps() const { return 4 * warpgroups; }
  SPRAT_INLINE constexpr int fragments() const {
    return kPanelChannels / kFragmentChannels * tokens / 8;
  }

  // A stage holds a block of K, or only a chunk if three blocks would not fit: boxes, then codes.
  SPRAT_INLINE constexpr int stage_inputs() const {
    const int block_bytes = tokens * kBlockInputs * input_bytes + chunk.block_bytes();
    return 3 * (block_bytes + 4 * Record::kMostBytes) > kMostSharedBytes ? kChunkInputs
                                                                         : kBlockInputs;
  }
  SPRAT_INLINE constexpr int box_bytes() const { return tokens * kBoxRowBytes; }
  SPRAT_INLINE constexpr int boxes() const { return stage_inputs() * input_bytes / kBoxRowBytes; }
  SPRAT_INLINE constexpr int code_bytes() const {
    return stage_inputs() / kChunkInputs * chunk.bytes();
  }
  SPRAT_INLINE constexpr int stage_bytes() const { return boxes() * box_bytes() + code_bytes(); }

  // What one warp hands over: its sums, and a cache line for a flag.
  SPRAT_INLINE constexpr int parcel_bytes() const {
    return fragments() / consumer_warps() * kFragmentSumBytes + 128;
  }
  // Registers move only between whole warpgroups, so a producer that gives its own up is one.
  SPRAT_INLINE constexpr bool trades_registers() const { return tokens > 128; }
  SPRAT_INLINE constexpr int threads() const {
    return warpgroups * kWarpgroupThreads + (trades_registers() ? kWarpgroupThreads : 32);
  }
  // Blocks that split a tile deal its fragments out in lots, and write a lot at a time.
  SPRAT_INLINE constexpr int lot_fragments() const { return tokens >= 96 ? 4 : is_small() ? 1 : 2; }
  SPRAT_INLINE constexpr int lots() const { return fragments() / lot_fragments(); }
  SPRAT_INLINE constexpr int lot_bytes() const { return lot_fragments() * kFragmentSumBytes; }
  // A small inbox has memory of its own, so that sums can be sent while others still multiply.
  SPRAT_INLINE constexpr bool inbox_is_apart() const { return tokens <= 32; }
};

constexpr Tile kTiles[] = {
    {8, 1, 2, 4, 2},  {16, 1, 2, 4, 2},  {32, 1, 2, 2, 2},  {48, 1, 2, 2, 4},  {64, 1, 2, 2, 4},
    {96, 2, 1, 1, 4}, {128, 2, 1, 1, 4}, {160, 2, 1, 1, 4}, {192, 2, 1, 1, 4}, {256, 2, 1, 1, 4},
};

inline Tile tile_for(int number, const Gemm& gemm) {
  return kTiles[number].with(gemm.layout.chunk, gemm.input_bytes());
}

// A cluster is one block, or several that divide the K of their only tile, or a pair that take
// neighbouring panels and share their copies of x.
struct Plan {
  int tile;  // Index into kTiles.
  int splits;
  int panels;
  int resident;
  int clusters;
  int shared_tiles = 0;  // The last tiles, cut along K to give every cluster an equal share.
  int stages = 0;

  SPRAT_INLINE int cluster_size() const { return splits * panels; }
  SPRAT_INLINE int64_t blocks() const { return int64_t{clusters} * cluster_size(); }

  // Of what a cluster computes.
  TileGrid grid(const Gemm& gemm) const {
    const int tokens = kTiles[tile].tokens;
    // A weight too large for L2 is read again for each band, and bytes leave room for taller ones.
    const bool is_tall = gemm.input_bytes() == 1 && int64_t{gemm.n} * gemm.k > 32 << 20;
    const int band = ceil_div(is_tall ? 2048 : 1024, tokens);
    return {gemm.layout.panels / panels, ceil_div(gemm.m, tokens), band};
  }

  // The tokens that each tile really takes. They are dealt evenly, because the copy engine is slow
  // to fill rows that lie outside x. A stage's other rows hold junk, whose sums are dropped.
  int tokens_taken(const Gemm& gemm) const {
    const int even_share = round_up(ceil_div(gemm.m, grid(gemm).token_tiles), 2);
    return at_most(even_share, gemm.m);
  }
};

// Byte offsets. The stages' records lie apart, to keep the stages aligned.
struct SharedLayout {
  int stage_record_bytes, records, inbox, token_scales, barriers, bytes;

  SharedLayout(const Tile& tile, const Gemm& gemm, int stages, int splits) {
    const int inbox_bytes = splits > 1 ? round_up(tile.lots(), splits) * tile.lot_bytes() : 0;
    stage_record_bytes = gemm.groups_per_block() * gemm.layout.record_bytes;
    records = stages * tile.stage_bytes();
    const int ring_bytes = records + stages * stage_record_bytes;
    inbox = tile.inbox_is_apart() ? ring_bytes : 0;
    token_scales = at_least(ring_bytes, inbox + inbox_bytes);
    barriers = token_scales + (tile.input_bytes == 1 ? 4 * tile.consumer_warps() * tile.tokens : 0);
    bytes = barriers + 8 * (2 * stages + 2);
  }
};

}  // namespace sprat::cuda::sm90a
