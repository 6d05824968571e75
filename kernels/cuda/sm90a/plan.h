// The rule that picks a tile and a way to divide the work: the least estimate.
#pragma once

#include "cuda/sm90a/estimate.h"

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

// As many as leave room for the tile's other resident blocks.
inline int stage_count(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kReservedByDriver = 1024;
  const Tile tile = tile_for(plan.tile, gemm);
  const int room = device.shared_bytes / plan.resident - kReservedByDriver;
  int stages = kMostStages;
  while (SharedLayout(tile, gemm, stages, plan.splits).bytes > room) --stages;
  return stages;
}

// With the smallest tile, blocks that each have a multiprocessor run up to a fifth slower if there
// is room for exactly one more. So they leave room for two, if their ring is then still deep.
inline Plan with_spare_room(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kDeepRing = 6;
  if (plan.tile != 0 || plan.resident != 2 || plan.shared_tiles) return plan;
  Plan roomier = plan;
  roomier.resident = 3;
  roomier.stages = stage_count(roomier, gemm, device);
  return plan.blocks() <= device.multiprocessors && roomier.stages >= kDeepRing ? roomier : plan;
}

// Very many long tiles of the smallest kind run up to 8% faster if they are dealt evenly to rather
// fewer than two blocks a multiprocessor, which leave room for the next kernel's two.
inline Plan in_even_turns(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kFewestBlocksOfK = 32, kFewestStages = 4;
  const int tiles = gemm.layout.panels, places = 2 * device.multiprocessors;
  if (!kTiles[plan.tile].is_small() || tiles <= places || gemm.layout.blocks < kFewestBlocksOfK)
    return plan;
  Plan even{plan.tile, 1, 1, 4, int(ceil_div(tiles, ceil_div(tiles, places)))};
  even.stages = stage_count(even, gemm, device);
  const bool suits = 4 * even.clusters > 3 * places && 8 * even.clusters <= 7 * places;
  return suits && even.stages >= kFewestStages ? even : plan;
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
  return in_even_turns(with_spare_room(best, gemm, machine.device), gemm, machine.device);
}

inline int64_t handover_bytes(const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  return plan.shared_tiles ? plan.blocks() * tile.consumer_warps() * tile.parcel_bytes() : 0;
}

}  // namespace sprat::cuda::sm90a
