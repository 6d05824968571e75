// A model of how long the kernel takes under a plan.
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

// Instructions that decode eight inputs' weights, roughly.
inline double decoding_work(const Gemm& gemm) {
  const int bits = bits_of(gemm.element);
  if (gemm.layout.groups && !is_integer(gemm.element)) return 14;
  const bool one_step = gemm.input_element == SPRAT_BF16 && !gemm.zero_point;
  const double dense = gemm.layout.groups ? (one_step ? 9 : 13) : bits == 4 ? 3 : bits < 8 ? 13 : 0;
  return gemm.sparse ? dense / 2 : dense;
}

// Roughly microseconds, here and below: the constants were fitted to rank an H100's plans, as
// docs/architecture.md says, not to foretell their times. This is for one block of K.
inline double block_time(const Tile& tile, const Gemm& gemm) {
  constexpr double kSmall = 0.49, kSmallInputByte = 0.00147, kSmallDecoding = 0.00328;
  constexpr double kInputByte = 0.294, kDecoding = 0.0156;
  // By sparsity, then by the bytes of an input.
  constexpr double kToken[2][2] = {{0.00262, 0.00626}, {0.00181, 0.00326}};
  if (tile.is_small()) {
    return kSmall + kSmallInputByte * tile.tokens * tile.input_bytes +
           kSmallDecoding * decoding_work(gemm);
  }
  return overlapped(kInputByte * tile.input_bytes + kDecoding * decoding_work(gemm),
                    kToken[gemm.sparse][tile.input_bytes - 1] * tile.tokens);
}

inline double estimate(const Plan& plan, const Gemm& gemm, const Machine& machine) {
  constexpr double kShallowRing = 1.34, kStoreToken = 0.0135, kPair = 11, kColdStart = 0.0254;
  constexpr double kCrowding = 0.0312, kCrowdingInThrees = 0.204, kDrift = 0.209,
                   kSteadyBlocks = 34.2;
  constexpr double kMemoryBytes = 2.9e6, kL2Bytes = 7.04e6;
  constexpr double kReductionToken = 0.036, kReductionBlock = 0.308;
  constexpr double kHandover = 4.55, kHandoverToken = 0.00925;

  const Tile tile = tile_for(plan.tile, gemm);
  const int usable = machine.usable_by_cluster_size[plan.cluster_size()];
  const double tiles = plan.grid(gemm).count() * plan.panels, blocks = gemm.layout.blocks;
  // On the busiest multiprocessor: its segments of work, how long each is, how many run at once,
  // and in how many turns.
  const bool shares = plan.shared_tiles > 0;
  const double segments = shares ? tiles / usable : std::ceil(tiles * plan.splits / usable);
  const double length = std::ceil(blocks / plan.splits);
  const double together =
      shares ? plan.blocks() / usable : std::min<double>(segments, plan.resident);
  const double turns = shares ? segments / together : std::ceil(segments / plan.resident);
  // Spare room lets the next kernel start early, but its blocks then spread unevenly.
  const bool has_room = together < plan.resident;
  const double crowding = !has_room || shares ? 0
                          : plan.splits == 3  ? kCrowdingInThrees
                                              : kCrowding;

  const double ring_blocks = double(plan.stages) * tile.stage_inputs() / kBlockInputs;
  const double waiting = turns * kShallowRing / (ring_blocks * ring_blocks);
  const double multiplying = length * ((segments + crowding) * block_time(tile, gemm) + waiting) +
                             std::ceil(turns) * kStoreToken * tile.tokens;
  const double weight_bytes = tile.chunk.block_bytes() + gemm.layout.record_bytes;
  const double x_bytes = tile.input_bytes * kBlockInputs * plan.tokens_taken(gemm) / plan.panels;
  const double reading = blocks * std::max(gemm.layout.panels * weight_bytes / kMemoryBytes,
                                           tiles * (weight_bytes + x_bytes) / kL2Bytes);
  double time = overlapped(multiplying, reading);
  if (!has_room) time += kColdStart;
  // Long blocks that should each have a multiprocessor tend to end up sharing some.
  if (has_room && together == 1 && tile.is_small())
    time += kDrift * std::max(length - kSteadyBlocks, 0.0);
  if (plan.panels > 1) time += kPair;
  if (plan.splits > 1) {
    const double sent_tokens = tile.tokens * (plan.splits - 1.0) / plan.splits;
    time += turns * (kReductionToken * sent_tokens + kReductionBlock * plan.splits);
  }
  if (shares) {
    time += ceil_div(plan.clusters, plan.shared_tiles) * (kHandover + kHandoverToken * tile.tokens);
  }
  return time;
}

}  // namespace sprat::cuda::sm90a
