// Sparsifies activations to 2:4 and quantizes them to FP8, straight into the layout of a sparse
// weight.
#pragma once

#include "cpu/layout.h"
#include "cpu/parallel.h"
#include "numeric/sparsity.h"

namespace sprat::cpu {

// Tokens past the last, which pad its strip, are zeros.
inline void sparsify_token(const SpratSparseActivations& job, int64_t token) {
  constexpr RowShape kRow{8, true};
  const SpratActivations& tokens = job.activations;
  const Layout layout(activations_as_weight(tokens));
  uint32_t largest = 0;
  for (int64_t row = 0; row < layout.rows; ++row) {
    largest = at_least(largest, KeptRow(job, token, row).largest());
  }
  const TokenScale scale(largest, tokens.code_element);
  uint8_t* packed = static_cast<uint8_t*>(tokens.codes);
  if (token < tokens.m)
    reinterpret_cast<float*>(packed + layout.channel_scales_offset())[token] = scale.scale;

  const int slot = token % kStripChannels;
  for (int64_t row = 0; row < layout.rows; ++row) {
    uint8_t* planes = packed + layout.row_offset(token / kStripChannels, row);
    const KeptRow kept(job, token, row);
    reinterpret_cast<uint32_t*>(planes)[slot] = kept.codes(scale, tokens.code_element);
    planes[kRow.positions_offset() + slot] = kept.positions();
  }
}

inline void sparsify_activations(const SpratSparseActivations& job, const SpratContext& context) {
  parallel_each(context, round_up(job.activations.m, kStripChannels), job.activations.k,
                [&](int64_t token) { sparsify_token(job, token); });
}

}  // namespace sprat::cpu
