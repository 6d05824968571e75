// Prunes activations to 2:4 and rounds them to FP8, straight into the layout of a sparse weight.
#pragma once

#include "cpu/layout.h"
#include "cpu/parallel.h"
#include "numeric/pruning.h"
#include "numeric/token_scale.h"

namespace sprat::cpu {

// Tokens past the last, which pad its strip, are zeros.
inline void prune_token(const SpratPruning& job, int64_t token) {
  constexpr RowShape kRow{8, true};
  const SpratRounding& tokens = job.rounding;
  const Layout layout(pruned_as_weight(tokens));
  const auto prune = [&](int64_t quad) {
    float inputs[4] = {};
    for (int at = 0; token < tokens.m && at < at_most(tokens.k - 4 * quad, 4); ++at) {
      inputs[at] = load_float(tokens.x, tokens.x_element, token * tokens.x_stride + 4 * quad + at);
    }
    return KeptPair(job, inputs);
  };
  uint32_t largest = 0;
  for (int64_t quad = 0; quad < 2 * layout.rows; ++quad)
    largest = at_least(largest, prune(quad).largest);
  const TokenScale scale(largest, tokens.code_element);
  uint8_t* packed = static_cast<uint8_t*>(tokens.codes);
  if (token < tokens.m)
    reinterpret_cast<float*>(packed + layout.channel_scales_offset())[token] = scale.scale;

  const auto encode = [&, fields = fields_of(tokens.code_element)](float value) {
    return scale.is_finite() ? float_to_narrow(value * scale.inverse, fields) : 0;
  };
  const int slot = token % kStripChannels;
  for (int64_t row = 0; row < layout.rows; ++row) {
    uint8_t* planes = packed + layout.row_offset(token / kStripChannels, row);
    const KeptPair low = prune(2 * row), high = prune(2 * row + 1);
    reinterpret_cast<uint32_t*>(planes)[slot] = encode(low.first) | encode(low.second) << 8 |
                                                encode(high.first) << 16 |
                                                encode(high.second) << 24;
    planes[kRow.positions_offset() + slot] = low.positions | high.positions << 4;
  }
}

inline void prune_tokens(const SpratPruning& job, const SpratContext& context) {
  parallel_each(context, round_up(job.rounding.m, kStripChannels), job.rounding.k,
                [&](int64_t token) { prune_token(job, token); });
}

}  // namespace sprat::cpu
