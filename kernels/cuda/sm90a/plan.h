// The rule that picks a tile and a way to divide the work: the least estimate.
#pragma once

#include "cuda/sm90a/estimate.h"
#include "cuda/sm90a/room.h"

namespace sprat::cuda::sm90a {

// Calls `visit` with every plan for this tile that is worth estimating, less its stage count.
template <class Visit>
void for_each_plan(int number, const Gemm& gemm, const Machine& machine, Visit visit) {
  const Tile& tile = kTiles[number];
  const int multiprocessors = machine.device.multiprocessors, blocks = gemm.layout.blocks;
  const int64_t tiles = Plan{number, 1, 1}.grid(gemm).count();
  const bool may_pair =
      tile.warpgroups > 1 && gemm.layout.panels % 2 == 0 && machine.usable_by_cluster_size[2];
  for (int resident = tile.least_resident; resident <= tile.most_resident; ++resident) {
    for (int splits = 2; splits <= at_most(blocks, kMostSplits); ++splits) {
      if (tiles * splits > multiprocessors * std::max(resident, 2)) break;
      if (machine.usable_by_cluster_size[splits])
        visit(Plan{number, splits, 1, resident, int(tiles)});
    }
    for (int panels = 1; panels <= 1 + may_pair; ++panels) {
      const int places = machine.usable_by_cluster_size[panels] / panels * resident;
      if (tiles / panels > places && resident < tile.most_resident) continue;
      visit(Plan{number, 1, panels, resident, int(at_most(tiles / panels, places))});
    }
  }

  // Shallower rings beat sharing, if they have room for all the tiles at once.
  if (tiles > multiprocessors * tile.least_resident &&
      tiles <= multiprocessors * tile.most_resident)
    return;
  // Blocks that share tiles are at different places in K, so x must stay in L2. The limit on K
  // keeps share_of within 32 bits.
  if (int64_t{gemm.input_bytes()} * gemm.m * gemm.k > 24 << 20 || blocks > 4096) return;
  for (int panels = 1; panels <= 1 + may_pair; ++panels) {
    const int64_t work = tiles / panels;
    const int crew = machine.usable_by_cluster_size[panels] / panels * tile.least_resident;
    if (work % crew && 5 * work >= crew && work * blocks >= 2 * crew) {
      visit(Plan{number, 1, panels, tile.least_resident, crew,
                 int(at_most(work, work % crew + crew))});
    }
  }
}

inline Plan choose_plan(const Gemm& gemm, const Machine& machine) {
  Plan best{};
  double best_time = INFINITY;
  for (int number = 0; number < int(std::size(kTiles)); ++number) {
    // The smallest tiles are for a whole batch that small, not for slices of a larger one.
    if (kTiles[number].is_small() && kTiles[number].tokens < gemm.m) continue;
    for_each_plan(number, gemm, machine, [&](Plan plan) {
      plan.stages = stage_count(plan, gemm, machine.device);
      const double time = plan.stages < 2 ? INFINITY : estimate(plan, gemm, machine);
      if (time < best_time) best = plan, best_time = time;
    });
    if (kTiles[number].tokens >= gemm.m) break;
  }
  best = with_shorter_ring(best, gemm, machine.device);
  best = without_room(best, gemm, machine);
  return in_even_turns(best, gemm, machine.device);
}

inline int64_t handover_bytes(const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  return plan.shared_tiles ? plan.blocks() * tile.consumer_warps() * tile.parcel_bytes() : 0;
}

}  // namespace sprat::cuda::sm90a
