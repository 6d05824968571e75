// Passes the sums of a shared tile's early parts, through the workspace, to the thread block that
// has its last part. Each warp deals with its twin alone, and the order of the additions is fixed.
//
// A block waits only for blocks of lower index, which were started before it and wait for nothing
// until they have handed over, so this cannot deadlock however few are resident.
#pragma once

#include "cuda/sm90a/mainloop.cuh"
#include "cuda/sm90a/schedule.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
class Handover {
  static constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  static constexpr int kWarpFragments = kTile.strips() * kTokenFragments;

 public:
  SPRAT_DEVICE Handover(const Arguments& arguments, int warp, int lane)
      : arguments_(arguments), warp_(warp), lane_(lane) {}

  SPRAT_DEVICE void give(const Sums<Decoder, kTile>& sums) const {
    uint4* to = fragments(blockIdx.x);
#pragma unroll
    for (int index = 0; index < kWarpFragments; ++index) {
      __stcg(to + index * kWarpThreads, fragment_at(sums_of_fragment<kTile>(sums, index)));
    }
    __syncwarp();
    if (lane_ == 0) store_release(flag(blockIdx.x), ready_mark(flag(blockIdx.x)));
  }

  // Adds the `missing` blocks of K that come before this thread block's stretch.
  SPRAT_DEVICE void take(int missing, Sums<Decoder, kTile>& sums) const {
    for (int back = 1; missing > 0; ++back) {
      const int giver = blockIdx.x - back * arguments_.plan.panels;
      if (lane_ == 0) {
        while (load_acquire(flag(giver)) != ready_mark(flag(giver))) continue;
        *flag(giver) = 0;
      }
      __syncwarp();
      const uint4* from = fragments(giver);
#pragma unroll
      for (int index = 0; index < kWarpFragments; ++index) {
        accumulate(sums_of_fragment<kTile>(sums, index), __ldcg(from + index * kWarpThreads));
      }
      const Range stretch = Schedule::stretch_of(arguments_, Schedule::cluster() - back);
      missing -= stretch.end - stretch.begin;
    }
  }

 private:
  // Zeroing the flags would cost a launch. Instead "ready" is 64 bits that depend on the flag's own
  // address, and is wiped as it is read, so uninitialised memory holds it with a chance of 2^-64.
  SPRAT_DEVICE static uint64_t ready_mark(const uint64_t* flag) {
    return 0xffa5'3c96'7f9d'e14b ^ reinterpret_cast<uintptr_t>(flag);
  }

  SPRAT_DEVICE uint8_t* parcel(int thread_block) const {
    const int index = thread_block * kTile.consumer_warps() + warp_;
    return arguments_.workspace + index * kTile.parcel_bytes();
  }

  SPRAT_DEVICE uint64_t* flag(int thread_block) const {
    return reinterpret_cast<uint64_t*>(parcel(thread_block) + kWarpFragments * kFragmentSumBytes);
  }

  SPRAT_DEVICE uint4* fragments(int thread_block) const {
    return reinterpret_cast<uint4*>(parcel(thread_block)) + lane_;
  }

  const Arguments& arguments_;
  const int warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
