// The rule that picks a tile and a way to divide K: the least time under a model of the kernel.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/device.h"
#include "cuda/sm90a/tiles.h"

namespace sprat::cuda::sm90a {

struct Machine {
  Device device;
  // Clusters cannot straddle groups of multiprocessors, so some sizes leave a few unused.
  int usable_by_cluster_size[kMostSplits + 1];
};

// Microseconds, here and below. The constants are an H100's; docs/architecture.md says how they
// were fitted. This is for multiplying one block of K.
inline double block_time(const Tile& tile, bool sparse) {
  struct Costs {
    double small, small_token, least, token;
  };
  // By sparsity, then by the bytes of an input.
  constexpr Costs kCosts[2][2] = {{{0.093, 0.0025, 0.26, 0.0019}, {0.054, 0.0086, 0.21, 0.0043}},
                                  {{0.12, 0.00028, 0.13, 0.0013}, {0.051, 0.0066, 0.15, 0.0035}}};
  const Costs& costs = kCosts[sparse][tile.input_bytes - 1];
  return tile.is_small() ? costs.small + costs.small_token * tile.tokens
                         : std::max(costs.least, costs.token * tile.tokens);
}

inline double estimate(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr double kBlockLatency = 0.079, kShallowRing = 0.39, kStoreToken = 0.0083;
  constexpr double kCrowdingInThrees = 0.45, kColdStart = 0.64, kPair = 6.7;
  constexpr double kMemoryBytes = 2.7e6, kL2Bytes[] = {7.6e6, 6.7e6};
  constexpr double kReduction = 0.021, kReductionToken = 0.017, kReductionBlock = 0.1;
  constexpr double kHandover = 0.88, kHandoverToken = 0.0054;

  const Tile tile = tile_for(plan.tile, gemm);
  const int usable = machine.usable_by_cluster_size[plan.cluster_size()];
  const double tiles = plan.grid(gemm).count() * plan.panels, blocks = gemm.layout.blocks;
  // On the busiest multiprocessor: its segments of work, how many run at once, and in how many
  // turns.
  const bool shares = plan.shared_tiles > 0;
  const double segments = shares ? tiles / usable : std::ceil(tiles * plan.splits / usable);
  const double together =
      shares ? plan.blocks() / usable : std::min<double>(segments, plan.resident);
  const double turns = shares ? segments / together : std::ceil(segments / plan.resident);
  // Spare room lets the next kernel start early, but then clusters of three pile up unevenly.
  const bool has_room = together < plan.resident;
  const double crowding = has_room && plan.splits == 3 ? kCrowdingInThrees : 0;

  const double ring_blocks = double(plan.stages) * tile.stage_inputs() / kBlockInputs;
  const double latency =
      (plan.resident > 1 ? kBlockLatency : 0) + kShallowRing / (ring_blocks * ring_blocks);
  const double multiplying =
      std::ceil(blocks / plan.splits) *
          ((segments + crowding) * block_time(tile, gemm.sparse) + turns * latency) +
      std::ceil(turns) * kStoreToken * tile.tokens;
  const double weight_bytes = tile.chunk.block_bytes() + gemm.layout.record_bytes;
  const double x_bytes = tile.input_bytes * kBlockInputs * plan.tokens_taken(gemm) / plan.panels;
  const double reading =
      blocks * std::max(gemm.layout.panels * weight_bytes / kMemoryBytes,
                        tiles * (weight_bytes + x_bytes) / kL2Bytes[tile.input_bytes - 1]);
  double time = overlapped(multiplying, reading);
  if (!has_room) time += kColdStart;
  if (plan.panels > 1) time += kPair;
  if (plan.splits > 1) {
    time += turns * (kReduction + kReductionToken * tile.tokens + kReductionBlock * plan.splits);
  }
  if (shares) {
    time += ceil_div(plan.clusters, plan.shared_tiles) * (kHandover + kHandoverToken * tile.tokens);
  }
  return time;
}

// Calls `visit` with every plan for this tile that is worth estimating, less its stage count.
template <class Visit>
void for_each_plan(int number, const Gemm& gemm, const Machine& machine, Visit visit) {
  const Tile& tile = kTiles[number];
  const int multiprocessors = machine.device.multiprocessors, blocks = gemm.layout.blocks;
  const int64_t tiles = Plan{number, 1, 1}.grid(gemm).count();
  for (int splits = 2; splits <= at_most(blocks, kMostSplits); ++splits) {
    if (tiles * splits > multiprocessors * std::max(tile.resident, 2)) break;
    if (machine.usable_by_cluster_size[splits]) {
      visit(Plan{number, splits, 1, tile.resident, int(tiles)});
    }
  }

  // Shallower rings beat a second turn for a few tiles, if that still leaves the next kernel room.
  const bool squeeze = tiles > multiprocessors * tile.resident &&
                       tiles <= multiprocessors * (tile.most_resident - 1);
  const int resident = squeeze ? tile.most_resident : tile.resident;
  // Blocks that share tiles are at different places in K, so x must stay in L2. The limit on K
  // keeps share_of within 32 bits.
  const bool may_share =
      int64_t{gemm.input_bytes()} * gemm.m * gemm.k <= 24 << 20 && blocks <= 4096;
  const bool may_pair =
      tile.warpgroups > 1 && gemm.layout.panels % 2 == 0 && machine.usable_by_cluster_size[2];
  for (int panels = 1; panels <= 1 + may_pair; ++panels) {
    const int64_t work = tiles / panels;
    const int places = machine.usable_by_cluster_size[panels] / panels;
    visit(Plan{number, 1, panels, resident, int(at_most(work, places * resident))});
    const int crew = places * at_most(tile.resident, 2);
    if (may_share && work % crew && 5 * work >= crew && work * blocks >= 2 * crew) {
      visit(Plan{number, 1, panels, tile.resident, crew, int(at_most(work, work % crew + crew))});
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

inline Plan choose_plan(const Gemm& gemm, const Machine& machine) {
  Plan best{};
  double best_time = INFINITY;
  for (int number = 0; number < int(std::size(kTiles)); ++number) {
    // The smallest tiles are for a whole batch that small, not for slices of a larger one.
    if (kTiles[number].is_small() && kTiles[number].tokens < gemm.m) continue;
    for_each_plan(number, gemm, machine, [&](Plan plan) {
      plan.stages = stage_count(plan, gemm, machine.device);
      const double time = estimate(plan, gemm, machine);
      if (time < best_time) best = plan, best_time = time;
    });
    // A larger tile than is needed can still win by its deeper ring, or by wgmma.
    if (kTiles[number].tokens >= gemm.m && !kTiles[number].is_small()) break;
  }
  return best;
}

inline int64_t handover_bytes(const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  return plan.shared_tiles ? plan.blocks() * tile.consumer_warps() * tile.parcel_bytes() : 0;
}

}  // namespace sprat::cuda::sm90a
