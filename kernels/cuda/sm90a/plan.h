// The rule that picks a tile and a way to divide the work: the least estimate.
#pragma once

#include "cuda/common/planning.h"
#include "cuda/sm90a/estimate.h"
#include "cuda/sm90a/occupancy.h"

namespace sprat::cuda::sm90a {

// Small tiles add in another order, and may scale a group's sum in place of its weights.
inline bool is_allowed(const Tile& tile, const Gemm& gemm) {
  return tile.exists() && !(gemm.is_batch_invariant && tile.is_small() && !tile.promotes);
}

// Calls `visit` with every plan for this tile that is worth estimating, less its stage count.
template <class Visit>
void for_each_plan(int number, const Gemm& gemm, const Machine& machine, Visit visit) {
  const Tile tile = tile_for(number, gemm);
  const int multiprocessors = machine.device.multiprocessors, k_tiles = gemm.layout.k_tiles;
  const int64_t tiles = Plan{number, 1, 1}.grid(gemm).count();
  const bool may_multicast =
      tile.is_large() && gemm.layout.panels % 2 == 0 && machine.usable_by_cluster_size[2];
  // A CTA leaves no room for more than the plan needs. Those that start by PDL would land unevenly.
  const auto resident_for = [&](int64_t ctas, int cluster_size) {
    return int(
        at_most(ceil_div(ctas, machine.usable_by_cluster_size[cluster_size]), tile.most_resident));
  };
  for (int split_k = 2; split_k <= at_most(k_tiles, kMostSplitK); ++split_k) {
    const int64_t ctas = tiles * split_k;
    if (gemm.is_batch_invariant || ctas > multiprocessors * at_least(tile.most_resident, 2)) break;
    if (!machine.usable_by_cluster_size[split_k]) continue;
    const int resident = resident_for(ctas, split_k);
    if (resident == 2 && ctas > paired_places(split_k, gemm, machine)) continue;
    visit(Plan{number, split_k, 1, resident, int(tiles)});
  }
  for (int multicast = 1; multicast <= 1 + may_multicast; ++multicast) {
    const int resident = resident_for(tiles, multicast);
    const int places = machine.usable_by_cluster_size[multicast] / multicast * resident;
    visit(Plan{number, 1, multicast, resident, int(at_most(tiles / multicast, places))});
  }

  // Stream-K needs to know the tiles, and would make a row's bits depend on its place.
  if (gemm.is_grouped() || gemm.is_batch_invariant) return;
  // Shallower rings beat stream-K, if they have room for all the tiles at once.
  if (tiles > 2 * multiprocessors && tiles <= multiprocessors * tile.most_resident) return;
  // Stream-K CTAs are at different places in K, so x must stay in L2. The limit on K
  // keeps nth_range within 32 bits.
  if (int64_t{gemm.input_bytes()} * gemm.m * gemm.k > 24 << 20 || k_tiles > 4096) return;
  // One warpgroup cannot keep a multiprocessor busy.
  for (int resident = 2 / tile.warpgroups; resident <= at_most(tile.most_resident, 2); ++resident) {
    for (int multicast = 1; multicast <= 1 + may_multicast; ++multicast) {
      const int64_t work = tiles / multicast;
      const int crew = machine.usable_by_cluster_size[multicast] / multicast * resident;
      if (work % crew && 5 * work >= crew && work * k_tiles >= 2 * crew)
        visit(Plan{number, 1, multicast, resident, crew, int(at_most(work, work % crew + crew))});
    }
  }
}

// The plans that the estimate chooses among.
inline std::vector<Plan> candidates(const Gemm& gemm, const Machine& machine) {
  std::vector<Plan> plans;
  const int rows = gemm.is_grouped() ? gemm.routing.tile_rows : gemm.m;
  for (int number = 0; number < int(std::size(kTiles)); ++number) {
    if (!is_allowed(tile_for(number, gemm), gemm)) continue;
    // The smallest tiles are for a whole batch that small, not for slices of a larger one.
    if ((kTiles[number].is_small() || gemm.is_grouped()) && kTiles[number].tokens < rows) continue;
    for_each_plan(number, gemm, machine, [&](Plan plan) {
      plan.stages = stage_count(plan, gemm, machine.device);
      if (plan.stages >= 2) plans.push_back(plan);
    });
    if (kTiles[number].tokens >= rows) break;
  }
  require(!plans.empty(), kNoSuchPlan);
  return plans;
}

// The mean, over the tiles of experts at four quantiles of their rows.
inline int likely_elastic_width(const Tile& tile, const LikelyRouting& likely) {
  int tiles = 0, widths = 0;
  for (const double deviations : {-1.15, -0.32, 0.32, 1.15}) {
    const int rows = std::clamp(likely.mean + deviations * likely.deviation, 1.0, 1e6);
    const int count = ceil_div(rows, tile.tokens);
    int width = tile.tokens;
    for (int number = 1; number < Tile::kWidths; ++number) {
      if (tile.width(number) * count >= rows) width = tile.width(number);
    }
    tiles += count, widths += count * width;
  }
  return widths / tiles;
}

inline int choose_tile_rows(const Gemm& gemm) {
  const LikelyRouting likely = gemm.likely_routing();
  return likely.best_tile_rows(kTiles, [&](const Tile& plain) {
    Tile tile = tile_for(plain, gemm);
    if (!is_allowed(tile, gemm)) return double{INFINITY};
    // Its shallow rings make a last wave of a few extra tiles nearly as slow as a full one.
    if (tile.tokens == 16 && likely.row_tiles(16) > 1.04 * likely.busy_experts())
      return double{INFINITY};
    if (tile.is_elastic()) tile.tokens = likely_elastic_width(tile, likely);
    // Among experts, two passes take 1.75 times as long as one, which is more than is estimated.
    constexpr double kSecondPass = 1.27;
    return (gemm.layout.k_tiles * k_tile_time(tile, gemm, {}) +
            Costs{}.store_token * plain.tokens) *
           (tile.is_swapped() && tile.tokens > 128 ? kSecondPass : 1);
  });
}

// A candidate as it is launched.
inline Plan refined(Plan plan, const Gemm& gemm, const Machine& machine) {
  plan = (gemm.is_grouped() ? in_deep_pairs : in_even_waves)(plan, gemm, machine);
  return with_window(plan, gemm, machine);
}

// `forced` is as in SpratProblem.
inline Plan choose_plan(const Gemm& gemm, const Machine& machine, int forced) {
  const auto time = [&](const Plan& plan) { return estimate(plan, gemm, machine); };
  return refined(least_or_forced(candidates(gemm, machine), forced, time), gemm, machine);
}

inline int64_t fixup_bytes(const Plan& plan, const Gemm& gemm) {
  const Tile tile = tile_for(plan.tile, gemm);
  return plan.stream_k_tiles ? plan.ctas() * tile.consumer_warps() * tile.partial_bytes() : 0;
}

}  // namespace sprat::cuda::sm90a
