// Adds the sums of a cluster that split one tile's K, without touching global memory.
//
// The tile's fragments are dealt out to the blocks in turn. Every block sends each fragment to the
// inbox of its owner, who adds them in order of rank, so the result never varies.
#pragma once

#include "cuda/sm90a/mainloop.cuh"
#include "cuda/sm90a/schedule.cuh"
#include "cuda/sm90a/token_scales.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
class Reduction {
  static constexpr int kWarps = kTile.consumer_warps();
  static constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;

 public:
  SPRAT_DEVICE Reduction(const Arguments& arguments, int warp, int lane)
      : arguments_(arguments),
        splits_(arguments.plan.splits),
        rank_(Schedule::rank(arguments)),
        warp_(warp),
        lane_(lane) {}

  SPRAT_DEVICE void finish(const Sums<Decoder, kTile>& sums, int first_channel,
                           Range tokens) const {
    if (warp_ == 0 && lane_ == 0) {
      const int owned = ceil_div(kTile.fragments() - rank_, splits_);
      filled().arrive_expecting(owned * splits_ * kFragmentSumBytes);
    }
    if constexpr (!kTile.inbox_is_apart()) {
      // The inboxes overlay the rings, which every warp of the cluster must have finished with.
      const Barrier drained = Ring(arguments_).cluster_drained();
      __syncwarp();
      if (lane_ < splits_) arrive_in_block(lane_, drained);
      drained.wait(0);
    }
    send_fragments(sums);
    filled().wait(0);
    add_owned_fragments(first_channel, tokens);
  }

 private:
  SPRAT_DEVICE Barrier filled() const { return Ring(arguments_).inbox_filled(); }

  SPRAT_DEVICE const uint4* slot(int index) const {
    const uint8_t* inbox = shared_memory + arguments_.shared.inbox;
    return reinterpret_cast<const uint4*>(inbox + index * kFragmentSumBytes) + lane_;
  }

  SPRAT_DEVICE void send_fragments(const Sums<Decoder, kTile>& sums) const {
    // Exact for these small numbers, and much shorter than a division for each fragment.
    const int reciprocal = ceil_div(1 << 16, splits_);
#pragma unroll
    for (int index = 0; index < kTile.strips() * kTokenFragments; ++index) {
      const int fragment = index * kWarps + warp_;
      const int first_slot = (fragment * reciprocal >> 16) * splits_;
      send(fragment - first_slot, shared_address(slot(first_slot + rank_)),
           fragment_at(sums_of_fragment<kTile>(sums, index)), filled());
    }
  }

  SPRAT_DEVICE void add_owned_fragments(int first_channel, Range tokens) const {
#pragma unroll 2
    for (int first_slot = warp_ * splits_; first_slot + rank_ < kTile.fragments();
         first_slot += kWarps * splits_) {
      const unsigned fragment = first_slot + rank_, index = fragment / kWarps;
      const int channel = warp_channel<kTile>(fragment % kWarps, index / kTokenFragments);
      const int token = index % kTokenFragments * kFragmentTokens;
      const ChannelPairWriter<Decoder> writer(arguments_.gemm,
                                              first_channel + channel + lane_channel(lane_));
      typename Decoder::Atom::Sum sums[4] = {};
#pragma unroll
      for (int source = 0; source < kMostSplits; ++source) {
        if (source < splits_) accumulate(sums, *slot(first_slot + source));
      }
      writer.write({tokens.begin + token, tokens.end}, sums,
                   StagedTokenScales<kTile>(arguments_, warp_, lane_).from(token));
    }
  }

  const Arguments& arguments_;
  const int splits_, rank_, warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
