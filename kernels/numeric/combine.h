// The weighted sum of each token's experts, for every back end.
#pragma once

#include "numeric/floats.h"
#include "numeric/stored.h"

namespace sprat {

constexpr int kCombinedChannels = 8;

SPRAT_INLINE int64_t combined_pieces(const SpratCombineJob& job) {
  return ceil_div(job.n, kCombinedChannels);
}

// One token's sums for a few channels, in the order of its slots.
class Combiner {
 public:
  SPRAT_INLINE Combiner(const SpratCombineJob& job, int64_t token, int64_t piece)
      : job_(job), token_(token), piece_(piece), first_slot_(token * job.slots.top_k) {}

  // `wait` is called before y is read, and perhaps after the routing is.
  template <class Wait>
  SPRAT_INLINE void run(Wait wait) const {
    const bool has_whole_pieces = job_.n % kCombinedChannels == 0;
    if (has_whole_pieces && job_.element == SPRAT_BF16) return add_pieces<SPRAT_BF16>(wait);
    if (has_whole_pieces && job_.element == SPRAT_FP16) return add_pieces<SPRAT_FP16>(wait);
    wait();
    const int64_t first = piece_ * kCombinedChannels;
    for (int64_t at = first; at < at_most(job_.n, first + kCombinedChannels); ++at) {
      float sum = 0;
      for (int64_t slot = first_slot_; slot < first_slot_ + job_.slots.top_k; ++slot) {
        const int64_t row = job_.slots.rows[slot];
        if (row < 0) continue;
        sum += load_float(job_.weights, job_.weight_element, slot) *
               load_float(job_.y, job_.element, row * job_.n + at);
      }
      store_float(job_.sums, job_.element, token_ * job_.n + at, sum);
    }
  }

 private:
  struct alignas(16) Piece {
    uint32_t pairs[kCombinedChannels / 2];
  };

  template <int Element, class Wait>
  SPRAT_INLINE void add_pieces(Wait wait) const {
    constexpr int kAtOnce = 8;  // So that their loads overlap.
    const int top_k = job_.slots.top_k;
    const int64_t pieces = job_.n / kCombinedChannels;
    float sums[kCombinedChannels] = {};
    for (int first = 0; first < top_k; first += kAtOnce) {
      int rows[kAtOnce];
      float weights[kAtOnce];
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        rows[at] = first + at < top_k ? job_.slots.rows[first_slot_ + first + at] : -1;
      }
      if (job_.weight_element == SPRAT_FP32) load_weights<SPRAT_FP32>(first, weights);
      if (job_.weight_element == SPRAT_BF16) load_weights<SPRAT_BF16>(first, weights);
      if (job_.weight_element == SPRAT_FP16) load_weights<SPRAT_FP16>(first, weights);
      wait();
      Piece terms[kAtOnce];
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        terms[at] =
            rows[at] < 0 ? Piece{} : static_cast<const Piece*>(job_.y)[rows[at] * pieces + piece_];
      }
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        if (rows[at] < 0) continue;
        SPRAT_UNROLL_ON_GPU for (int lane = 0; lane < kCombinedChannels; ++lane) {
          sums[lane] +=
              weights[at] * half_to_float(terms[at].pairs[lane / 2] >> lane % 2 * 16, Element);
        }
      }
    }
    Piece rounded = {};
    SPRAT_UNROLL_ON_GPU for (int lane = 0; lane < kCombinedChannels; ++lane) {
      rounded.pairs[lane / 2] |= uint32_t{float_to_half(sums[lane], Element)} << lane % 2 * 16;
    }
    static_cast<Piece*>(job_.sums)[token_ * pieces + piece_] = rounded;
  }

  template <int Element, int Count>
  SPRAT_INLINE void load_weights(int first, float (&weights)[Count]) const {
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; ++at) {
      const int64_t slot = first_slot_ + at_most(first + at, job_.slots.top_k - 1);
      weights[at] = load_float(job_.weights, Element, slot);
    }
  }

  const SpratCombineJob& job_;
  const int64_t token_, piece_, first_slot_;
};

}  // namespace sprat
