// The tiles of the `cuda` back end, and the rule that picks one.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/device.h"
#include "cuda/common/gemm.h"

namespace sprat::cuda::mma {

constexpr int kWarps = 4;

// In one step each warp multiplies a strip of 64 channels by a chunk of 64 inputs for all of the
// tile's tokens. Warps that share a strip take alternate chunks: they are `slices` of K.
struct Tile {
  int tokens, slices;

  SPRAT_INLINE constexpr int strips() const { return kWarps / slices; }
  SPRAT_INLINE constexpr int channels() const { return strips() * kStripChannels; }
  SPRAT_INLINE constexpr int steps(const Layout& layout) const {
    return layout.blocks * 2 / slices;
  }
};

constexpr Tile kTiles[] = {{8, 2}, {16, 2}, {32, 2}, {64, 1}};

// 7.5 has no asynchronous copies to keep in flight, and 64 KB of shared memory.
SPRAT_INLINE constexpr int stage_count(int architecture) { return architecture >= 80 ? 4 : 2; }

struct Plan {
  int tile;    // Index into kTiles.
  int splits;  // Thread blocks that share one tile's K. A second kernel adds their sums in order.

  TileGrid grid(const Gemm& gemm) const {
    return {ceil_div(gemm.n, kTiles[tile].channels()), ceil_div(gemm.m, kTiles[tile].tokens), 16};
  }

  int64_t partial_bytes(const Gemm& gemm) const {
    if (splits == 1) return 0;
    return int64_t{4} * splits * round_up(gemm.m, 2) * gemm.layout.panels * kPanelChannels;
  }
};

// The time of a plan, in steps of a multiprocessor that is kept full.
inline double estimate(const Plan& plan, const Gemm& gemm, const Device& device) {
  const Tile tile = kTiles[plan.tile];
  const double resident = ceil_div(plan.grid(gemm).count() * plan.splits, device.multiprocessors);
  const double steps = ceil_div(tile.steps(gemm.layout), plan.splits);
  // A lone block cannot hide its own latencies.
  const double work = std::max(resident, 1.4) * (steps + 2);
  const double step_bytes = double(kBlockBytes) * device.multiprocessors;
  return work + (plan.splits > 1 ? 3 + plan.partial_bytes(gemm) / step_bytes : 0);
}

inline Plan choose_plan(const Gemm& gemm, const Device& device) {
  constexpr int kMostSplits = 16;
  constexpr int64_t kMostPartialBytes = 32 << 20;
  Plan best{0, 1};
  while (best.tile + 1 < int(std::size(kTiles)) && kTiles[best.tile].tokens < gemm.m) ++best.tile;
  double best_time = estimate(best, gemm, device);
  const int most_splits = at_most(kTiles[best.tile].steps(gemm.layout), kMostSplits);
  for (Plan plan{best.tile, 2}; plan.splits <= most_splits; ++plan.splits) {
    if (plan.partial_bytes(gemm) > kMostPartialBytes) break;
    const double time = estimate(plan, gemm, device);
    if (time < best_time) best = plan, best_time = time;
  }
  return best;
}

}  // namespace sprat::cuda::mma
