// The arguments of a GEMM kernel, and the rule that divides its work.
#pragma once

#include "numeric/row_tiles.h"
#include "rocm/layout.h"

namespace sprat::rocm {

// A CTA takes a panel of channels, a tile of tokens, and a range of K.
struct Gemm {
  static constexpr int kFewTokens = 16, kManyTokens = 64;

  SpratProblem problem;
  Layout layout;
  int group_shift;  // input >> group_shift is the group.
  int tile_tokens, token_tiles, split_k;
  void* partials = nullptr;  // [split][token][channel of any panel], if K is split.
  const float* input_block_scales = nullptr;  // [token][K tile], for FP8 in blocks.

  // No AMD GPU was timed for this. It splits K until each compute unit has enough CTAs to
  // cover the latency of memory, while a range stays long enough to repay its accumulators' round
  // trip.
  Gemm(const SpratProblem& its_problem, int compute_units)
      : problem(its_problem),
        layout(problem.weight),
        group_shift(problem.weight.quant.group_scale.group_k
                        ? __builtin_ctz(problem.weight.quant.group_scale.group_k)
                        : 31),
        tile_tokens(problem.m <= 2 * kFewTokens ? kFewTokens : kManyTokens),
        token_tiles(ceil_div(problem.m, tile_tokens)) {
    if (const int rows = problem.routing.tile_rows) {
      tile_tokens = rows <= kFewTokens ? kFewTokens : kManyTokens;
      token_tiles = most_row_tiles(problem.m, problem.weight.experts, rows), split_k = 1;
      return;
    }
    const bool few = tile_tokens == kFewTokens;
    const int64_t wanted = int64_t{compute_units} * (few ? 4 : 1) / tiles();
    split_k = at_least(at_most(at_most(wanted, 16), layout.k_tiles / (few ? 2 : 4)), 1);
    if (problem.plan == SPRAT_BATCH_INVARIANT) split_k = 1;
  }

  SPRAT_INLINE int64_t tiles() const { return int64_t{layout.panels} * token_tiles; }

  SPRAT_INLINE int64_t partial_index(int split, int64_t token, int channel) const {
    return (split * problem.m + token) * layout.panels * kPanelChannels + channel;
  }
  int64_t partial_bytes() const { return split_k > 1 ? 4 * partial_index(split_k, 0, 0) : 0; }

  SPRAT_INLINE const uint8_t* packed() const { return static_cast<const uint8_t*>(problem.packed); }
};

struct Tile {
  int panel, first_token, split;
  int first_k_tile, end_k_tile;
};

}  // namespace sprat::rocm
