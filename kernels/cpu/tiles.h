// A strip's accumulators for a batch of tokens, and the multiplies that add a run of inputs to
// them.
//
// A run lies within one group, so its weights are used exactly and its sum is scaled once, in fp32.
#pragma once

#include "cpu/lanes.h"
#include "cpu/staging.h"

namespace sprat::cpu {

template <class Isa, bool ScalesInputs>
struct StripAccumulators {
  using Accumulators = typename Isa::Accumulators;
  using Operand = typename Isa::Operand;
  using Input = typename Isa::Input;

  static constexpr bool kIsFloat = std::is_same_v<Accumulators, typename Isa::Floats>;
  static constexpr int kStripVectors = kStripChannels / Isa::kLanes;
  static constexpr int kRowSteps = kRowInputs / Isa::kOperandDepth;
  // The accumulators of a full tile take 3/4 of the registers.
  static constexpr int kTileTokens = 6;
  static constexpr int kTileVectors = Isa::kRegisters / 8;

  int tokens;
  // Of the run.
  const Input* x;
  const float* input_scales;  // One a token.
  int rows;
  typename Isa::Floats scales[kStripVectors];
  Operand panel[kTileK / kRowInputs * kRowSteps][kTileVectors];  // Stays in L1.

  Accumulators totals[kBatchTokens][kStripVectors];

  // Adds the run to the totals of up to `Tokens` tokens and `Vectors` vectors of channels.
  template <int Tokens, int Vectors, class WeightsOfRow>
  SPRAT_INLINE void add_tile(int count, int token, int vector, WeightsOfRow weights_of_row) {
    if constexpr (Tokens > 1) {
      if (count < Tokens)
        return add_tile<Tokens - 1, Vectors>(count, token, vector, weights_of_row);
    }
    Accumulators accumulators[Tokens][Vectors] = {};
    const Input* inputs = x + token * kTileK;
    for (int row = 0, end = rows; row < end; ++row, inputs += kRowInputs) {
      const auto weights = weights_of_row(row);
      SPRAT_UNROLL for (int step = 0; step < kRowSteps; ++step) {
        Operand operands[Vectors];
        SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) operands[v] = weights(step, v);
        SPRAT_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Input* input = inputs + t * kTileK + step * Isa::kOperandDepth;
          SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
            accumulators[t][v] = Isa::multiply_add(accumulators[t][v], operands[v], input);
            keep_in_order(accumulators[t][v]);
          }
        }
      }
    }
    add_all(token, vector, accumulators);
  }

  // This and the next are not inlined: all decoders share them.
  __attribute__((noinline)) void add_panel(int first_token, int vector) {
    if constexpr (Isa::kPairsTokens) Isa::pair_steps(panel, rows * kRowSteps);
    for (int token = first_token; token < tokens; token += kTileTokens) {
      if constexpr (Isa::kPairsTokens) {
        add_pairs<kTileTokens>(tokens - token, token, vector);
      } else {
        add_tile<kTileTokens, kTileVectors>(tokens - token, token, vector, [&](int row) {
          return [this, row](int step, int v) { return panel[row * kRowSteps + step][v]; };
        });
      }
    }
  }

  // A short run may start in the middle of a matrix.
  SPRAT_INLINE int rows_before_run() const {
    return reinterpret_cast<uintptr_t>(x) / sizeof(Input) % Isa::kMatrixInputs / kRowInputs;
  }

  __attribute__((noinline)) void add_panel_on_matrix_unit() {
    static_assert(kTileVectors == kStripVectors);
    // The unit reads whole matrices. x is zero past K, but stale memory might hold NaN.
    const int skipped = rows_before_run();
    const int whole_rows = round_up(skipped + rows, Isa::kMatrixInputs / kRowInputs);
    for (int row = 0; row < whole_rows; ++row) {
      if (row >= skipped && row < skipped + rows) continue;
      __builtin_memset(panel + row * kRowSteps, 0, kRowSteps * sizeof panel[0]);
    }
    // Each matrix of accumulators is scaled a turn late, while the unit works on the next.
    constexpr int kRows = Isa::kMatrixTokens, kLineInputs = 64 / sizeof(Input);
    Accumulators accumulators[2][kRows][kStripVectors];
    const int count = tokens, waves = ceil_div(count, kRows);
    const Input* inputs = x - skipped * kRowInputs;
    for (int turn = 0; turn <= waves; ++turn, inputs += kRows * kTileK) {
      if (turn < waves) {
        Isa::multiply_matrices(accumulators[turn % 2], inputs, panel[0], whole_rows * kRowInputs);
      }
      if (turn == 0) continue;
      const int first = (turn - 1) * kRows;
      for (int t = 0; t < at_most(count - first, kRows); ++t) {
        SPRAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          __builtin_prefetch(inputs + (kRows + t) * kTileK + v * kLineInputs % kTileK);
          add(first + t, v, accumulators[1 - turn % 2][t][v]);
        }
      }
    }
  }

 private:
  template <int Tokens>
  SPRAT_INLINE void add_pairs(int count, int token, int vector) {
    if constexpr (Tokens > 1) {
      if (count < Tokens) return add_pairs<Tokens - 1>(count, token, vector);
    }
    Accumulators accumulators[Tokens][kTileVectors];
    Isa::multiply_pairs(accumulators, x + token * kTileK, panel, rows * kRowSteps);
    add_all(token, vector, accumulators);
  }

  template <int Tokens, int Vectors>
  SPRAT_INLINE void add_all(int token, int vector, Accumulators (&accumulators)[Tokens][Vectors]) {
    SPRAT_UNROLL for (int t = 0; t < Tokens; ++t) {
      SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) add(token + t, vector + v, accumulators[t][v]);
    }
  }

  SPRAT_INLINE void add(int token, int vector, Accumulators accumulators) {
    if constexpr (ScalesInputs) {
      totals[token][vector] += accumulators * (scales[vector] * input_scales[token]);
    } else if constexpr (kIsFloat) {
      totals[token][vector] += accumulators * scales[vector];
    } else {
      totals[token][vector] += accumulators;
    }
  }
};

}  // namespace sprat::cpu
