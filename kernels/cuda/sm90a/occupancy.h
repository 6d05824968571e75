// How much of a multiprocessor a plan's CTAs take. What they leave lets the next kernel start
// by PDL, with effects that the estimate cannot foresee, so these rules come from timings.
#pragma once

#include "cuda/sm90a/estimate.h"

namespace sprat::cuda::sm90a {

// As many as leave room for the tile's other resident CTAs.
inline int stage_count(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kReservedByDriver = 1024;
  const Tile tile = tile_for(plan.tile, gemm);
  const int room = device.shared_bytes / plan.resident - kReservedByDriver;
  int stages = kMostStages;
  while (SharedLayout(tile, gemm, stages, plan.split_k).bytes > room) --stages;
  return stages;
}

inline bool has_wide_weights(const Tile& tile) { return tile.chunk.lane_words > 4; }

// Where two CTAs fit, the deepest ring is not the fastest. The smallest tile's CTAs, if each
// has a multiprocessor, are then more often joined there by another, and take a third longer.
// CTAs that come in twos anyway lose a few percent, unless they take whole tiles of wide weights.
inline Plan with_shorter_ring(Plan plan, const Gemm& gemm, const Device& device) {
  constexpr int kLoneStages = 8, kEnoughBytes = 80 << 10;
  if (plan.resident != 2) return plan;
  const Tile tile = tile_for(plan.tile, gemm);
  const bool is_lone = plan.ctas() <= device.multiprocessors;
  if (is_lone && plan.tile == 0) {
    Plan in_threes = plan;
    in_threes.resident = 3;
    plan.stages = at_most(plan.stages, at_least(kLoneStages, stage_count(in_threes, gemm, device)));
  } else if (!is_lone && (plan.split_k > 1 || !has_wide_weights(tile))) {
    plan.stages = at_most(plan.stages, ceil_div(kEnoughBytes, tile.stage_bytes()));
  }
  return plan;
}

// Room for the next kernel saves a microsecond or two, but its CTAs may then land two to a
// multiprocessor. That costs more with long ranges of wide weights, and in clusters of three
// that have much to multiply.
inline Plan without_room(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr int kLongRange = 96;
  const Tile tile = tile_for(plan.tile, gemm);
  const int usable = machine.usable_by_cluster_size[plan.cluster_size()];
  if (tile.is_small() || plan.stream_k_tiles || plan.ctas() > usable) return plan;
  const bool is_long = gemm.layout.k_tiles >= kLongRange * plan.split_k && has_wide_weights(tile);
  const bool is_busy =
      plan.split_k == 3 && tile.tokens > 32 && tile.input_bytes == 2 && !gemm.sparse;
  if (!is_long && !is_busy) return plan;
  Plan alone = plan;
  alone.resident = 1;
  alone.stages = stage_count(alone, gemm, machine.device);
  return alone;
}

// Experts' smallest tiles run up to 6% faster on two CTAs a multiprocessor with deep rings than
// on more with shallow ones, unless only more can take them all at once.
inline Plan in_deep_pairs(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kStages = 8;
  const int places = 2 * device.multiprocessors;
  const double tiles = gemm.layout.panels * gemm.likely_token_tiles(kTiles[0].tokens);
  const bool fits_more = tiles > places && tiles <= plan.resident * device.multiprocessors;
  if (plan.tile != 0 || plan.split_k > 1 || plan.resident == 2 || fits_more) return plan;
  Plan pairs{plan.tile, 1, 1, 2, at_most(plan.clusters, places)};
  pairs.stages = at_most(stage_count(pairs, gemm, device), kStages);
  return pairs;
}

// Very many long tiles of the smallest kind run up to 8% faster if they are dealt evenly to rather
// fewer than two CTAs a multiprocessor, which leave room for the next kernel's two.
inline Plan in_even_waves(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kFewestKTiles = 32, kFewestStages = 4;
  const int tiles = gemm.layout.panels, places = 2 * device.multiprocessors;
  if (!kTiles[plan.tile].is_small() || tiles <= places || gemm.layout.k_tiles < kFewestKTiles)
    return plan;
  Plan even{plan.tile, 1, 1, 4, int(ceil_div(tiles, ceil_div(tiles, places)))};
  even.stages = stage_count(even, gemm, device);
  const bool suits = 4 * even.clusters > 3 * places && 8 * even.clusters <= 7 * places;
  return suits && even.stages >= kFewestStages ? even : plan;
}

}  // namespace sprat::cuda::sm90a
