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

  SPRAT_INLINE constexpr int resident() const { return tokens > 16 ? 2 : 4; }
  SPRAT_INLINE constexpr int strips() const { return kWarps / slices; }
  SPRAT_INLINE constexpr int channels() const { return strips() * kStripChannels; }
  SPRAT_INLINE constexpr int steps(const Layout& layout) const {
    return layout.blocks * 2 / slices;
  }
};

constexpr Tile kTiles[] = {{8, 2}, {16, 2}, {32, 2}, {64, 1}};

// 7.5 has no asynchronous copies to keep in flight, and 64 KB of shared memory. 8.6 has 99 KB.
SPRAT_INLINE constexpr int stage_count(int architecture, int lane_words) {
  return architecture < 80 ? 2 : lane_words > 5 ? 3 : 4;
}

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

// Microseconds. The constants are an H100's; docs/architecture.md says how they were fitted.
inline double estimate(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr double kStep = 0.017, kStepToken = 0.0084, kStepLatency = 0.21, kFill = 1.5;
  constexpr double kMemoryBytes = 3e6;
  constexpr double kSecondKernel = 2.5, kSplit = 0.11, kPartialByte = 0.23e-6;

  const Tile tile = kTiles[plan.tile];
  const double blocks = ceil_div(plan.grid(gemm).count() * plan.splits, device.multiprocessors);
  const double turns = std::ceil(blocks / tile.resident());
  const double steps = ceil_div(tile.steps(gemm.layout), plan.splits);
  const double step = kStep + kStepToken * tile.tokens * gemm.input_bytes() / 2;
  const double multiplying = steps * (blocks * step + turns * kStepLatency) + turns * kFill;
  const double time = overlapped(multiplying, gemm.layout.bytes() / kMemoryBytes);
  if (plan.splits == 1) return time;
  return time + kSecondKernel + kSplit * plan.splits + kPartialByte * plan.partial_bytes(gemm);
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
