// The weighted sum of each token's experts, for every back end.
#pragma once

#include "numeric/floats.h"
#include "numeric/stored.h"

namespace sprat {

constexpr int kCombinedChannels = 8;

SPRAT_INLINE int64_t combined_pieces(const SpratCombineJob& job) {
  return ceil_div(job.n, kCombinedChannels);
}

// One token's sum of a few channels, in the order of its slots.
SPRAT_INLINE void combine_piece(const SpratCombineJob& job, int64_t token, int64_t piece) {
  struct alignas(16) Halves {
    uint16_t values[kCombinedChannels];
  };
  constexpr int kAtOnce = 4;
  const int64_t channel = piece * kCombinedChannels, first_slot = token * job.slots.top_k;
  const int top_k = job.slots.top_k, element = job.element;
  float sums[kCombinedChannels] = {};
  if (element == SPRAT_FP32 || job.n % kCombinedChannels) {
    for (int64_t at = channel; at < at_most(job.n, channel + kCombinedChannels); ++at) {
      float sum = 0;
      for (int64_t slot = first_slot; slot < first_slot + top_k; ++slot) {
        const int64_t row = job.slots.rows[slot];
        if (row < 0) continue;
        sum += load_float(job.weights, job.weight_element, slot) *
               load_float(job.y, element, row * job.n + at);
      }
      store_float(job.sums, element, token * job.n + at, sum);
    }
    return;
  }
  for (int first = 0; first < top_k; first += kAtOnce) {
    Halves terms[kAtOnce] = {};
    float weights[kAtOnce] = {};
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
      const int64_t slot = first_slot + first + at;
      const int64_t row = first + at < top_k ? job.slots.rows[slot] : -1;
      if (row < 0) continue;
      terms[at] = static_cast<const Halves*>(job.y)[row * combined_pieces(job) + piece];
      weights[at] = load_float(job.weights, job.weight_element, slot);
    }
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
      SPRAT_UNROLL_ON_GPU for (int lane = 0; lane < kCombinedChannels; ++lane) {
        sums[lane] += weights[at] * half_to_float(terms[at].values[lane], element);
      }
    }
  }
  Halves rounded;
  SPRAT_UNROLL_ON_GPU for (int lane = 0; lane < kCombinedChannels; ++lane) {
    rounded.values[lane] = float_to_half(sums[lane], element);
  }
  static_cast<Halves*>(job.sums)[token * combined_pieces(job) + piece] = rounded;
}

}  // namespace sprat
