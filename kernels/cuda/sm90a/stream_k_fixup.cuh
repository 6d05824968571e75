// The stream-K fix-up. A tile's partials go through the workspace to the CTA that has its last
// range. Each warp deals with its twin alone, and the order of the additions is fixed.
//
// A CTA spins on CTAs of lower index, which write their partials before they wait for anything. The
// grid is never larger than its multiprocessors hold at once, so with no other kernel that spins
// beside it, every CTA starts in the end, in whatever order. Beside one, such as a call on another
// stream, it relies on CTAs starting in order of index. GPUs do so, but CUDA does not promise it.
#pragma once

#include "cuda/sm90a/mainloop.cuh"
#include "cuda/sm90a/schedule.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
class StreamKFixup {
  static constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  static constexpr int kWarpFragments = kTile.strips() * kTokenFragments;

 public:
  SPRAT_DEVICE StreamKFixup(const Arguments& arguments, int warp, int lane)
      : arguments_(arguments), warp_(warp), lane_(lane) {}

  SPRAT_DEVICE void give(const Accumulators<Decoder, kTile>& accumulators) const {
    uint4* to = fragments(blockIdx.x);
#pragma unroll
    for (int index = 0; index < kWarpFragments; ++index) {
      __stcg(to + index * kWarpThreads,
             fragment_at(accumulators_of_fragment<kTile>(accumulators, index)));
    }
    __syncwarp();
    if (lane_ == 0) store_release(flag(blockIdx.x), ready_mark(flag(blockIdx.x)));
  }

  // Adds the `missing` K tiles that come before this CTA's range.
  SPRAT_DEVICE void take(int missing, Accumulators<Decoder, kTile>& accumulators) const {
    for (int back = 1; missing > 0; ++back) {
      const int giver = blockIdx.x - back * arguments_.plan.multicast;
      // After a spin by one lane, ptxas would take the warp for divergent in every later mainloop.
      while (__any_sync(~0u, load_acquire(flag(giver)) != ready_mark(flag(giver)))) continue;
      if (lane_ == 0) *flag(giver) = 0;
      const uint4* from = fragments(giver);
#pragma unroll
      for (int index = 0; index < kWarpFragments; ++index) {
        accumulate(accumulators_of_fragment<kTile>(accumulators, index),
                   __ldcg(from + index * kWarpThreads));
      }
      const Range range = Schedule::range_of(arguments_, Schedule::cluster() - back);
      missing -= range.end - range.begin;
    }
  }

 private:
  // Zeroing the flags would cost a launch. Instead "ready" is 64 bits that depend on the flag's own
  // address, and is wiped as it is read, so uninitialised memory holds it with a chance of 2^-64.
  SPRAT_DEVICE static uint64_t ready_mark(const uint64_t* flag) {
    return 0xffa5'3c96'7f9d'e14b ^ reinterpret_cast<uintptr_t>(flag);
  }

  SPRAT_DEVICE uint8_t* partial(int cta) const {
    const int index = cta * kTile.consumer_warps() + warp_;
    return arguments_.workspace + index * kTile.partial_bytes();
  }

  SPRAT_DEVICE uint64_t* flag(int cta) const {
    return reinterpret_cast<uint64_t*>(partial(cta) + kWarpFragments * kFragmentAccumulatorBytes);
  }

  SPRAT_DEVICE uint4* fragments(int cta) const {
    return reinterpret_cast<uint4*>(partial(cta)) + lane_;
  }

  const Arguments& arguments_;
  const int warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
