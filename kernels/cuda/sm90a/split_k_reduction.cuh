// Split-K: adds the accumulators of a cluster's CTAs, without touching global memory.
//
// A warp's accumulators are cut into lots of a few fragments, which are dealt out to the CTAs in
// turn. Every CTA puts each lot in the inbox of its owner. There the same warp, which already has
// its channels' scales, adds them in order of rank, so the result never varies.
#pragma once

#include "cuda/sm90a/mainloop.cuh"
#include "cuda/sm90a/schedule.cuh"
#include "cuda/sm90a/token_scales.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
class SplitKReduction {
  using Writer = ChannelPairWriter<Decoder>;
  static constexpr int kLotFragments = kTile.lot_fragments();
  static constexpr int kWarpLots = kTile.lots() / kTile.consumer_warps();
  static constexpr int kStripLots = kWarpLots / kTile.strips();

 public:
  SPRAT_DEVICE SplitKReduction(const Arguments& arguments, int warp, int lane)
      : arguments_(arguments),
        split_k_(arguments.plan.split_k),
        reciprocal_(ceil_div(1 << 16, split_k_)),
        rank_(Schedule::rank(arguments)),
        warp_(warp),
        lane_(lane) {}

  SPRAT_DEVICE void finish(const Accumulators<Decoder, kTile>& accumulators,
                           const Writer (&writers)[2], Range tokens) const {
    finish(accumulators, [&](unsigned index, const auto& sums) {
      const int token = index % kStripLots * kLotFragments * kFragmentTokens;
      // Copies, since a choice between addresses would put both in local memory.
      const bool is_first = kTile.strips() == 1 || index < kStripLots;
      const Writer writer = is_first ? Writer(writers[0]) : Writer(writers[1]);
      writer.write({tokens.begin + token, tokens.end}, sums,
                   StagedTokenScales<Decoder, kTile>(arguments_, warp_, lane_).from(token));
    });
  }

  // `write` gets the number of one of the warp's lots, and its sums.
  SPRAT_DEVICE void finish(const Accumulators<Decoder, kTile>& accumulators, auto write) const {
    if (warp_ == 0 && lane_ == 0) {
      filled().arrive_expecting(owned_before(kTile.lots()) * (split_k_ - 1) * kTile.lot_bytes());
    }
    if constexpr (!kTile.inbox_is_apart()) {
      // The inboxes overlay the rings, which every warp of the cluster must have finished with.
      const Barrier drained = Ring(arguments_).cluster_drained();
      sync_warps<kTile.consumer_warps()>();
      if (warp_ == 0 && lane_ < split_k_) arrive_in_cta(lane_, drained);
      drained.wait(0);
    }
    deal_lots(accumulators);
    filled().wait(0);
    add_owned_lots(write);
  }

 private:
  SPRAT_DEVICE Barrier filled() const { return Ring(arguments_).inbox_filled(); }

  // Exact for these small numbers, and much shorter than a division.
  SPRAT_DEVICE int round_of(int lot) const { return lot * reciprocal_ >> 16; }
  SPRAT_DEVICE int owned_before(int lot) const { return round_of(lot - rank_ + split_k_ - 1); }

  SPRAT_DEVICE uint4* slot(int index, int fragment) const {
    uint8_t* lot = shared_memory + arguments_.shared.inbox + index * kTile.lot_bytes();
    return reinterpret_cast<uint4*>(lot + fragment * kFragmentAccumulatorBytes) + lane_;
  }

  SPRAT_DEVICE void deal_lots(const Accumulators<Decoder, kTile>& accumulators) const {
#pragma unroll
    for (int index = 0; index < kWarpLots; ++index) {
      const int lot = warp_ * kWarpLots + index;
      const int first_slot = round_of(lot) * split_k_, owner = lot - first_slot;
#pragma unroll
      for (int at = 0; at < kLotFragments; ++at) {
        uint4* to = slot(first_slot + rank_, at);
        const uint4 values =
            fragment_at(accumulators_of_fragment<kTile>(accumulators, index * kLotFragments + at));
        // A CTA's own lots stay off the cluster's network, which is slow.
        if (owner == rank_) {
          *to = values;
        } else {
          send(owner, shared_address(to), values, filled());
        }
      }
    }
  }

  SPRAT_DEVICE void add_owned_lots(auto write) const {
    const int first_lot = warp_ * kWarpLots;
#pragma unroll 1
    for (int first_slot = owned_before(first_lot) * split_k_;
         first_slot + rank_ < first_lot + kWarpLots; first_slot += split_k_) {
      typename Decoder::Atom::Accumulator accumulators[4 * kLotFragments] = {};
#pragma unroll
      for (int source = 0; source < kMostSplitK; ++source) {
        if (source >= split_k_) break;
#pragma unroll
        for (int at = 0; at < kLotFragments; ++at) {
          accumulate(accumulators + 4 * at, *slot(first_slot + source, at));
        }
      }
      write(first_slot + rank_ - first_lot, accumulators);
    }
  }

  const Arguments& arguments_;
  const int split_k_, reciprocal_, rank_, warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
