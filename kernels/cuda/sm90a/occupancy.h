// How much of a multiprocessor, and of memory's queues, a plan's CTAs take. What they leave lets
// the next kernel start by PDL, with effects that the estimate cannot foresee, so these rules come
// from timings.
#pragma once

#include "cuda/sm90a/estimate.h"

namespace sprat::cuda::sm90a {

// As many as leave room for the tile's other resident CTAs.
inline int stage_count(const Plan& plan, const Gemm& gemm, const Device& device) {
  constexpr int kReservedByDriver = 1024;
  const Tile tile = tile_for(plan.tile, gemm);
  const int room = device.shared_bytes / plan.resident - kReservedByDriver - tile.table_bytes;
  int stages = kMostStages;
  while (stages > 0 && SharedLayout(plan, gemm, stages).bytes > room) --stages;
  return stages;
}

inline bool has_wide_weights(const Tile& tile) { return tile.chunk.lane_words > 4; }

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

// Such CTAs all ask the same stack of memory at once, and only a deep queue keeps the others busy.
inline bool camps_on_stacks(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr int64_t kRunBytes = 8 << 10;
  const int odd_factor = machine.memory_stacks >> __builtin_ctz(machine.memory_stacks);
  const int64_t panel_bytes = gemm.layout.k_tile_offset(1, 0);
  return odd_factor > 1 && !plan.stream_k_tiles &&
         panel_bytes % (plan.split_k * odd_factor * kRunBytes) == 0;
}

// Memory is full with a few megabytes on their way. More only queues, so that some CTAs start late
// or fall behind, and then finish alone.
inline Plan with_window(Plan plan, const Gemm& gemm, const Machine& machine) {
  constexpr int64_t kBytesInAll = 4600000, kCtaBytes = 40 << 10;
  const Tile tile = tile_for(plan.tile, gemm);
  const int64_t bytes = at_most(kBytesInAll / plan.ctas(), kCtaBytes);
  const int enough = at_least(int(ceil_div(bytes, tile.code_bytes())), 2);
  const bool is_limited = tile.warpgroups == 1 && !camps_on_stacks(plan, gemm, machine);
  plan.window = is_limited ? at_most(enough, plan.stages) : plan.stages;
  // More would take bandwidth from the kernel that is still running.
  plan.prefetch = gemm.is_grouped() ? 2 : tile.is_small() ? 4 : at_most(enough, 4);
  return plan;
}

}  // namespace sprat::cuda::sm90a
