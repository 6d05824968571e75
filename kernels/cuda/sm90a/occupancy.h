// How much of a multiprocessor, and of memory's queues, a plan's CTAs take. The estimate cannot
// foresee the effects, so these rules come from timings.
#pragma once

#include "cuda/sm90a/estimate.h"

namespace sprat::cuda::sm90a {

inline int shared_bytes_of_cta(int resident, const Device& device) {
  constexpr int kReservedByDriver = 1024;
  return device.shared_bytes / resident - kReservedByDriver;
}

// CTAs that surely run at once, two to a multiprocessor. Clusters that start by PDL land wherever
// the kernel before has left gaps. In a tight fit the last find no room, and start a second wave.
inline int paired_places(int cluster_size, const Gemm& gemm, const Machine& machine) {
  constexpr int kSpareClusters = 4;
  // After a quantizer, even a loose fit of the largest clusters has taken 40% longer.
  if (gemm.quantizes_input && cluster_size == kMostSplitK) return 0;
  const int spare = cluster_size > 2 ? kSpareClusters * cluster_size : 0;
  return machine.paired_by_cluster_size[cluster_size] - spare;
}

// As many as leave room for the tile's other resident CTAs.
inline int stage_count(const Plan& plan, const Gemm& gemm, const Device& device) {
  const Tile tile = tile_for(plan.tile, gemm);
  const int room = shared_bytes_of_cta(plan.resident, device) - tile.table_bytes;
  int stages = kMostStages;
  while (stages > 0 && SharedLayout(plan, gemm, stages).bytes > room) --stages;
  return stages;
}

// Experts' smallest tiles run up to 6% faster on two CTAs a multiprocessor with deep rings than
// on more with shallow ones, unless only more can take them all at once.
inline Plan in_deep_pairs(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr int kStages = 8;
  const Device& device = machine.device;
  const int places = 2 * device.multiprocessors;
  const double tiles = gemm.layout.panels * gemm.likely_token_tiles(kTiles[0].tokens);
  const bool fits_more = tiles > places && tiles <= plan.resident * device.multiprocessors;
  if (plan.tile != 0 || plan.split_k > 1 || plan.resident <= 2 || fits_more) return plan;
  Plan pairs{plan.tile, 1, 1, 2, at_most(plan.clusters, places)};
  pairs.stages = at_most(stage_count(pairs, gemm, device), kStages);
  return pairs;
}

// Such CTAs all ask the same stack of memory at once, and only a deep queue keeps the others busy.
inline bool camps_on_stacks(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr int64_t kRunBytes = 8 << 10;
  const int odd_factor = machine.memory_stacks >> __builtin_ctz(machine.memory_stacks);
  const int64_t panel_bytes = gemm.layout.k_tile_offset(1, 0);
  return odd_factor > 1 && !plan.stream_k_tiles &&
         panel_bytes % (plan.split_k * odd_factor * kRunBytes) == 0;
}

// Very many small tiles that camp so run up to 7% faster if they are dealt evenly to rather fewer
// than two CTAs a multiprocessor.
inline Plan in_even_waves(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr int kFewestKTiles = 32;
  const int tiles = gemm.layout.panels, places = 2 * machine.device.multiprocessors;
  if (!kTiles[plan.tile].is_small() || tiles <= places || gemm.layout.k_tiles < kFewestKTiles)
    return plan;
  Plan even{plan.tile, 1, 1, 2, int(ceil_div(tiles, ceil_div(tiles, places)))};
  even.stages = stage_count(even, gemm, machine.device);
  const bool suits = 4 * even.clusters > 3 * places && 8 * even.clusters <= 7 * places;
  return suits && camps_on_stacks(even, gemm, machine) ? even : plan;
}

// Memory is full with a few megabytes on their way. More only queues, so that some CTAs start late
// or fall behind, and then finish alone.
inline Plan with_window(Plan plan, const Gemm& gemm, const Machine& machine) {
  constexpr int64_t kBytesInAll = 4600000, kCtaBytes = 40 << 10;
  const Tile tile = tile_for(plan.tile, gemm);
  const int64_t bytes = at_most(kBytesInAll / plan.ctas(), kCtaBytes);
  const int enough = at_least(int(ceil_div(bytes, tile.code_bytes())), 2);
  const bool is_limited = !tile.is_large() && !camps_on_stacks(plan, gemm, machine);
  plan.window = is_limited ? at_most(enough, plan.stages) : plan.stages;
  // More would take bandwidth from the kernel that is still running.
  plan.prefetch = gemm.is_grouped() ? 2 : tile.is_small() ? 4 : at_most(enough, 4);
  return plan;
}

}  // namespace sprat::cuda::sm90a
