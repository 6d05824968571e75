// The tiles of the `sm90a` back end, and how a thread block's shared memory is divided.
#pragma once

#include "cuda/common/gemm.h"

namespace sprat::cuda::sm90a {

constexpr int kWarpgroupThreads = 128;
constexpr int kMostStages = 16;
constexpr int kMostSplits = 8;          // The largest portable cluster.
constexpr int kFragmentSumBytes = 512;  // 16 channels x 8 tokens in fp32.

// A tile is one panel of channels by some number of tokens.
struct Tile {
  int tokens;
  int warpgroups;  // That multiply, each taking one or two strips. One more warp issues the copies.
  int resident;    // Thread blocks that divide a multiprocessor's shared memory, as a rule.
  int most_resident;  // Those that its registers have room for.
  int batch;          // Steps of 16 inputs in one commit of wgmma; 0 multiplies by warp instead.
  int chains;         // Sets of sums that take steps in turn, so that multiplies overlap.

  SPRAT_INLINE constexpr int strips() const { return kPanelChannels / kStripChannels / warpgroups; }
  SPRAT_INLINE constexpr int consumer_warps() const { return 4 * warpgroups; }
  SPRAT_INLINE constexpr int fragments() const {
    return kPanelChannels / kFragmentChannels * tokens / 8;
  }
  SPRAT_INLINE constexpr int chunk_x_bytes() const { return tokens * kChunkInputs * 2; }
  SPRAT_INLINE constexpr int stage_bytes() const { return 2 * chunk_x_bytes() + kBlockBytes; }
  // What one warp hands over: its sums, and a cache line for a flag.
  SPRAT_INLINE constexpr int parcel_bytes() const {
    return fragments() / consumer_warps() * kFragmentSumBytes + 128;
  }
  // Registers move only between whole warpgroups, so a producer that gives its own up is one.
  SPRAT_INLINE constexpr bool trades_registers() const { return tokens > 128; }
  SPRAT_INLINE constexpr int threads() const {
    return warpgroups * kWarpgroupThreads + (trades_registers() ? kWarpgroupThreads : 32);
  }
  // A small inbox has memory of its own, so that sums can be sent while others still multiply.
  SPRAT_INLINE constexpr bool inbox_is_apart() const { return tokens <= 32; }
};

constexpr Tile kTiles[] = {
    {8, 1, 4, 4, 0, 1},   {16, 1, 2, 4, 0, 1},  {32, 1, 2, 2, 2, 1},  {48, 1, 2, 2, 4, 1},
    {64, 1, 2, 2, 4, 1},  {96, 2, 1, 1, 4, 1},  {128, 2, 1, 1, 4, 1}, {160, 2, 1, 1, 4, 1},
    {192, 2, 1, 1, 4, 1}, {256, 2, 1, 1, 4, 1},
};

struct Plan {
  int tile;    // Index into kTiles.
  int splits;  // Blocks in a cluster. If several, they divide the K of their only tile.
  int resident;
  int clusters;
  int shared_tiles =
      0;  // The last tiles, which are cut along K to give every block an equal share.
  int stages = 0;
};

inline TileGrid grid_of(const Tile& tile, const Gemm& gemm) {
  return {gemm.layout.panels, ceil_div(gemm.m, tile.tokens), ceil_div(1024, tile.tokens)};
}

// The tokens that each tile really takes. They are dealt evenly, because the copy engine is slow to
// fill rows that lie outside x. A stage's other rows hold junk, whose sums are dropped.
inline int tokens_taken(const Tile& tile, const Gemm& gemm) {
  return ceil_div(gemm.m, grid_of(tile, gemm).token_tiles);
}

// Byte offsets. A stage holds one block of K: two chunks of x, then codes; its records lie apart.
struct SharedLayout {
  int stage_record_bytes, records, inbox, barriers, bytes;

  SharedLayout(const Tile& tile, const Gemm& gemm, int stages, int splits) {
    const int inbox_bytes = splits > 1 ? round_up(tile.fragments(), splits) * kFragmentSumBytes : 0;
    stage_record_bytes = gemm.groups_per_block() * gemm.layout.record_bytes;
    records = stages * tile.stage_bytes();
    const int ring_bytes = records + stages * stage_record_bytes;
    inbox = tile.inbox_is_apart() ? ring_bytes : 0;
    barriers = ring_bytes > inbox + inbox_bytes ? ring_bytes : inbox + inbox_bytes;
    bytes = barriers + 8 * (2 * stages + 2);
  }
};

}  // namespace sprat::cuda::sm90a
