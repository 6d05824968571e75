// The tiles of the `cuda` back end, and the rule that picks one.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "cuda/common/device.h"
#include "cuda/common/gemm.h"
#include "cuda/common/planning.h"
#include "cuda/mma/costs.h"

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
    return layout.k_tiles * 2 / slices;
  }
};

constexpr Tile kTiles[] = {{8, 2}, {16, 2}, {32, 2}, {64, 1}};

// The last adds in another order than the rest, and has no registers for FP8's scaled promotions.
inline std::span<const Tile> tiles_for(const Gemm& gemm) {
  const bool scales_sums = is_fp8(gemm.input_element) && gemm.layout.groups;
  return {kTiles, std::size(kTiles) - (gemm.is_batch_invariant || scales_sums)};
}

// 7.5 has no asynchronous copies to keep in flight, and 64 KB of shared memory. 8.6 has 99 KB.
SPRAT_INLINE constexpr int stage_count(int architecture, int lane_words) {
  return architecture < 80 ? 2 : lane_words > 5 ? 3 : 4;
}

struct Plan {
  int tile;     // Index into kTiles.
  int split_k;  // CTAs that divide one tile's K. A second kernel adds their accumulators in order.

  TileGrid grid(const Gemm& gemm) const {
    return {ceil_div(gemm.n, kTiles[tile].channels()), gemm.token_tiles(kTiles[tile].tokens), 16};
  }

  TokenTiles token_tiles(const Gemm& gemm) const {
    const int tokens = kTiles[tile].tokens;
    return {gemm.token_tiles(tokens), gemm.is_grouped() ? gemm.routing.tile_rows : tokens, tokens};
  }

  // In a grouped GEMM each tile's partials start at a whole tile.
  int64_t partial_tokens(const Gemm& gemm) const {
    const int64_t tokens = kTiles[tile].tokens;
    return gemm.is_grouped() ? gemm.token_tiles(tokens) * tokens : round_up(gemm.m, 2);
  }

  int64_t partial_bytes(const Gemm& gemm) const {
    if (split_k == 1) return 0;
    return int64_t{4} * split_k * partial_tokens(gemm) * gemm.layout.panels * kPanelChannels;
  }
};

inline double step_time(const Tile& tile, const Gemm& gemm, const Costs& costs) {
  return costs.step + costs.step_token * tile.tokens * gemm.input_bytes() / 2;
}

// Microseconds. The constants are an H100's; docs/architecture.md says how they were fitted.
inline double estimate(const Plan& plan, const Gemm& gemm, const Device& device,
                       const Costs& costs = {}) {
  const Tile tile = kTiles[plan.tile];
  const double tiles = plan.grid(gemm).channel_tiles * gemm.likely_token_tiles(tile.tokens);
  const double ctas = std::ceil(tiles * plan.split_k / device.multiprocessors);
  const double waves = std::ceil(ctas / tile.resident());
  const double steps = ceil_div(tile.steps(gemm.layout), plan.split_k);
  const double step = step_time(tile, gemm, costs);
  const double multiplying =
      steps * (ctas * step + waves * costs.step_latency) + waves * costs.fill;
  const double time =
      overlapped(multiplying, gemm.likely_experts() * gemm.layout.bytes() / costs.memory_bytes);
  if (plan.split_k == 1) return time;
  return time + costs.second_kernel + costs.split * plan.split_k +
         costs.partial_byte * plan.partial_bytes(gemm);
}

// The plans that the estimate chooses among.
inline std::vector<Plan> candidates(const Gemm& gemm) {
  constexpr int kMostSplitK = 16;
  constexpr int64_t kMostPartialBytes = 32 << 20;
  const int rows = gemm.is_grouped() ? gemm.routing.tile_rows : gemm.m;
  Plan plan{0, 1};
  const auto tiles = tiles_for(gemm);
  require(gemm.routing.tile_rows <= tiles.back().tokens, kNoSuchPlan);
  while (plan.tile + 1 < int(tiles.size()) && tiles[plan.tile].tokens < rows) ++plan.tile;
  const int most_split_k =
      gemm.is_batch_invariant ? 1 : at_most(tiles[plan.tile].steps(gemm.layout), kMostSplitK);
  std::vector<Plan> plans;
  while (plan.split_k <= most_split_k && plan.partial_bytes(gemm) <= kMostPartialBytes) {
    plans.push_back(plan);
    ++plan.split_k;
  }
  return plans;
}

inline int choose_tile_rows(const Gemm& gemm) {
  return gemm.likely_routing().best_tile_rows(tiles_for(gemm), [&](const Tile& tile) {
    return step_time(tile, gemm, {}) + Costs{}.step_latency / tile.resident();
  });
}

// `forced` is as in SpratProblem.
inline Plan choose_plan(const Gemm& gemm, const Device& device, int forced) {
  const auto time = [&](const Plan& plan) { return estimate(plan, gemm, device); };
  return least_or_forced(candidates(gemm), forced, time);
}

}  // namespace sprat::cuda::mma
