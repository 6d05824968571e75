// A grouped GEMM's tiles of rows: how many there are, and which weight each multiplies.
#pragma once

#include <cmath>

#include "numeric/stored.h"

namespace sprat {

// Packed experts follow each other, each as aligned as the first.
SPRAT_INLINE int64_t expert_stride(int64_t packed_bytes) { return round_up(packed_bytes, 256); }

// Under any routing.
SPRAT_INLINE int most_row_tiles(int64_t rows, int64_t experts, int tile_rows) {
  return at_most((rows + experts * (tile_rows - 1)) / tile_rows, rows);
}

// Where a row is in the problem's x. Rows that no slot took have junk for a token.
SPRAT_INLINE int64_t token_of_row(const int32_t* row_tokens, int tokens, int64_t row) {
  return row_tokens ? at_most(uint32_t(row_tokens[row]), uint32_t(tokens - 1)) : row;
}
SPRAT_INLINE int64_t token_of_row(const SpratProblem& problem, int64_t row) {
  return token_of_row(problem.row_tokens, problem.routing.tokens, row);
}

// If each token chooses its experts at random.
struct LikelyRouting {
  double experts, mean, deviation;  // The last two are of one expert's rows.
  int tokens;

  LikelyRouting(int64_t its_experts, int64_t rows, const SpratRouting& routing)
      : experts(its_experts),
        mean(double(rows) / routing.choices),
        deviation(std::sqrt(mean * std::fmax(1 - mean / routing.tokens, 0.25))),
        tokens(routing.tokens) {}

  double busy_experts() const {
    return experts * (1 - std::pow(std::fmax(1 - mean / tokens, 0), tokens));
  }

  // An expert's tiles are the multiples of `tile_rows` that its rows exceed.
  double row_tiles(int tile_rows) const {
    const int first = std::fmax((mean - 4 * deviation) / tile_rows, 1);
    double more = first - 1;
    for (double rows = double(first) * tile_rows; rows < mean + 4 * deviation; rows += tile_rows) {
      more += std::erfc((rows + 0.5 - mean) / deviation / std::sqrt(2)) / 2;
    }
    return busy_experts() + experts * more;
  }

  // The rows of whichever of a back end's tiles costs least in all.
  template <class Tiles, class Cost>
  int best_tile_rows(const Tiles& tiles, Cost cost_of) const {
    int best = 0;
    double least = INFINITY;
    for (const auto& tile : tiles) {
      const int rows = at_most(tile.tokens, tokens);
      if (const double cost = row_tiles(rows) * cost_of(tile); cost < least)
        best = rows, least = cost;
    }
    return best;
  }
};

// All the rows against one expert's weight and bias.
SPRAT_INLINE SpratProblem problem_of_expert(SpratProblem problem, int expert,
                                            int64_t packed_bytes) {
  SpratEpilogue& epilogue = problem.epilogue;
  problem.packed =
      static_cast<const uint8_t*>(problem.packed) + expert * expert_stride(packed_bytes);
  if (epilogue.bias) {
    const int64_t bytes = problem.weight.n * (epilogue.bias_element == SPRAT_FP32 ? 4 : 2);
    epilogue.bias = static_cast<const uint8_t*>(epilogue.bias) + expert * bytes;
  }
  return problem;
}

}  // namespace sprat
