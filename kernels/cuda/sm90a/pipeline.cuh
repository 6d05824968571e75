// What the producer and the consumers of a CTA share: the ring of stages.
#pragma once

#include "cuda/sm90a/ptx.cuh"
#include "cuda/sm90a/tiles.h"

namespace sprat::cuda::sm90a {

// Where each CTA's first codes are, in a form that takes one line of constants and no division.
// Finding a tile in the usual way takes a cold kernel as long as a trip to memory.
struct alignas(32) Head {
  const uint8_t* codes;
  int64_t panel_bytes;
  int rank_step;  // K tiles from one CTA of a cluster to the next, in 16-bit fixed point.
  int k_tiles;    // None, unless cluster i takes panel i.
};

struct Arguments {
  CUtensorMap x_map;
  Head head;
  Gemm gemm;
  Plan plan;
  TileGrid grid;
  int tokens_taken, box_rows;
  SharedLayout shared;
  uint8_t* workspace;
};

// The swizzle of x repeats every 1024 bytes.
extern __shared__ __align__(1024) uint8_t shared_memory[];

// Two CTAs take turns to multicast x to both. The other's producer says when its own stage
// is free, by one more arrival on the copier's barrier.
SPRAT_DEVICE bool issues_multicast(int stage) { return stage % 2 == blockIdx.x % 2; }

// An offset in shared memory as an address that the assembler cannot see through. Otherwise it
// works it out again on every turn of a loop, and the smallest tiles have no other warp to hide
// that.
template <bool Keep>
SPRAT_DEVICE uint32_t kept_address(uint32_t offset) {
  const uint32_t address = shared_address(shared_memory) + offset;
  return Keep ? __shfl_sync(~0u, address, threadIdx.x % kWarpThreads) : address;
}

SPRAT_DEVICE const uint8_t* shared_pointer(uint32_t address) {
  return static_cast<const uint8_t*>(__cvta_shared_to_generic(address));
}

// One thread's position in the ring.
class Ring {
 public:
  SPRAT_DEVICE explicit Ring(const Arguments& arguments)
      : Ring(arguments, kept_address<false>(arguments.shared.barriers)) {}
  SPRAT_DEVICE Ring(const Arguments& arguments, uint32_t barriers)
      : stages_(arguments.plan.stages), base_(shared_address(shared_memory)), barriers_(barriers) {}

  SPRAT_DEVICE uint32_t base() const { return base_; }
  SPRAT_DEVICE int stage() const { return stage_; }
  SPRAT_DEVICE Barrier inbox_filled() const { return {barriers_}; }
  SPRAT_DEVICE Barrier cluster_drained() const { return {barriers_ + 8}; }
  SPRAT_DEVICE Barrier filled(int stage) const { return {barriers_ + 16 + 16 * stage}; }
  SPRAT_DEVICE Barrier emptied(int stage) const { return {barriers_ + 24 + 16 * stage}; }

  // One thread of each consumer warp makes some, since a warp makes only one at a time.
  template <Tile kTile>
  SPRAT_DEVICE void init_barriers(const Plan& plan, int warp) const {
#pragma unroll 1
    for (int stage = warp; stage < stages_; stage += kTile.consumer_warps()) {
      const bool waits_for_peer = plan.multicast > 1 && issues_multicast(stage);
      filled(stage).init(1);
      emptied(stage).init(kTile.consumer_warps() * kWarpThreads + waits_for_peer);
    }
    if (warp == kTile.consumer_warps() - 1) {
      inbox_filled().init(1);
      cluster_drained().init(plan.split_k);
    }
    publish_barriers();
  }

  SPRAT_DEVICE void wait_until_filled() const { filled(stage_).wait(lap_parity_); }
  // On the first lap this asks about the phase before the first, which counts as ended.
  SPRAT_DEVICE void wait_until_emptied() const { emptied(stage_).wait(lap_parity_ ^ 1); }

  // For the stage this many before. Those before the first count as filled, likewise.
  SPRAT_DEVICE void wait_until_filled(int before) const {
    const bool wraps = stage_ < before;
    filled(stage_ - before + wraps * stages_).wait(lap_parity_ ^ wraps);
  }

  SPRAT_DEVICE void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_parity_ ^= 1;
  }

 private:
  int stages_;
  uint32_t base_, barriers_;
  int stage_ = 0;
  uint32_t lap_parity_ = 0;
};

}  // namespace sprat::cuda::sm90a
