// A model of how long the kernel takes under a plan.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/device.h"
#include "cuda/common/planning.h"
#include "cuda/sm90a/costs.h"
#include "cuda/sm90a/tiles.h"

namespace sprat::cuda::sm90a {

struct Machine {
  Device device;
  // Clusters cannot straddle groups of multiprocessors, so some sizes leave a few unused.
  int usable_by_cluster_size[kMostSplitK + 1];
  int paired_by_cluster_size[kMostSplitK + 1];  // CTAs that run at once, two to a multiprocessor.
  int memory_stacks = 5;
};

// Instructions that decode eight inputs' weights, roughly.
inline double decoding_work(const Gemm& gemm) {
  const int bits = bits_of(gemm.element);
  if (is_fp8(gemm.input_element)) return bits == 4 ? 7 : 0;
  if (gemm.layout.groups && !is_integer(gemm.element)) return 14;
  const bool one_step = gemm.input_element == SPRAT_BF16 && !gemm.zero_point;
  const double dense = gemm.layout.groups ? (one_step ? 9 : 13) : bits == 4 ? 3 : bits < 8 ? 13 : 0;
  return gemm.sparse ? dense / 2 : dense;
}

// Roughly microseconds, here and below: the constants were fitted to rank an H100's plans, as
// docs/architecture.md says, not to foretell their times. This is for one K tile.
inline double k_tile_time(const Tile& tile, const Gemm& gemm, const Costs& costs) {
  // By sparsity, then by the bytes of an input.
  const double token[2][2] = {{costs.byte_token, costs.half_token},
                              {costs.sparse_byte_token, costs.sparse_half_token}};
  if (tile.is_small()) {
    return costs.small_tile + costs.small_input_byte * tile.tokens * tile.input_bytes +
           costs.small_decoding * decoding_work(gemm);
  }
  const double multiplying = token[gemm.sparse][tile.input_bytes - 1] * tile.tokens;
  if (tile.promotes) {
    const bool loads_scales = tile.has_input_scales && !tile.is_swapped();
    return costs.promotion + costs.promoted_decoding * decoding_work(gemm) +
           multiplying * (tile.is_large() ? costs.promoted_large_token : costs.promoted_token) *
               (loads_scales ? costs.scaled_promotion : 1);
  }
  return overlapped(costs.input_byte * tile.input_bytes + costs.decoding * decoding_work(gemm),
                    multiplying);
}

inline double estimate(const Plan& plan, const Gemm& gemm, const Machine& machine,
                       const Costs& costs = {}) {
  const Tile tile = tile_for(plan.tile, gemm);
  const int usable = machine.usable_by_cluster_size[plan.cluster_size()];
  const double tiles = gemm.layout.panels * gemm.likely_token_tiles(tile.tokens),
               k_tiles = gemm.layout.k_tiles;
  // On the busiest multiprocessor: its segments of work, how long each is, how many run at once,
  // and in how many waves.
  const bool is_stream_k = plan.stream_k_tiles > 0;
  double segments = is_stream_k ? tiles / usable : std::ceil(tiles * plan.split_k / usable);
  // Pairs waste fewer places than that, and are a candidate only if all run at once.
  if (plan.resident == 2 && plan.split_k > 1) segments = std::min(segments, 2.0);
  const double length = std::ceil(k_tiles / plan.split_k);
  const double together =
      is_stream_k ? plan.ctas() / usable : std::min<double>(segments, plan.resident);
  const double waves = is_stream_k ? segments / together : std::ceil(segments / plan.resident);
  // A tile that is made to share a multiprocessor does not fill it alone.
  const bool is_lone = together == 1 && tile.most_resident > 1;
  const double lone_time = tile.warpgroups == 1    ? costs.lone_warpgroup
                           : tile.input_bytes == 1 ? costs.lone_byte_tile
                                                   : costs.lone_half_tile;
  const double k_tile = k_tile_time(tile, gemm, costs) +
                        is_lone * (lone_time + costs.lone_decoding * decoding_work(gemm));

  const double ring_k_tiles = double(plan.stages) * tile.stage_inputs() / kTileK;
  const double waiting = waves * costs.shallow_ring / (ring_k_tiles * ring_k_tiles);
  const double multiplying =
      length * (segments * k_tile + waiting) + std::ceil(waves) * costs.store_token * tile.tokens;
  const double weight_bytes = tile.chunk.k_tile_bytes() + gemm.layout.record_bytes;
  const double x_bytes = tile.input_bytes * kTileK * plan.tokens_taken(gemm) / plan.multicast;
  const double reading = k_tiles * std::max(gemm.likely_experts() * gemm.layout.panels *
                                                weight_bytes / costs.memory_bytes,
                                            tiles * (weight_bytes + x_bytes) / costs.l2_bytes);
  double time = overlapped(multiplying, reading);
  // Experts' long CTAs are better split than the dense layers that were timed.
  constexpr double kLoneExpertCtas = 1.35;
  if (gemm.is_grouped() && is_lone && tile.is_small()) time *= kLoneExpertCtas;
  if (plan.multicast > 1) time += costs.multicast;
  if (plan.split_k > 1) {
    const double sent_tokens = tile.tokens * (plan.split_k - 1.0) / plan.split_k;
    time += waves * (costs.reduction_token * sent_tokens + costs.reduction_cta * plan.split_k);
  }
  if (is_stream_k) {
    time += ceil_div(plan.clusters, plan.stream_k_tiles) *
            (costs.fixup + costs.fixup_token * tile.tokens);
  }
  return time;
}

}  // namespace sprat::cuda::sm90a
