// Arm's matrix multiplies take two channels by two tokens, and two steps of the dot products.
#pragma once

#include <arm_neon.h>

#include "cpu/lanes.h"
#include "cpu/staging.h"

namespace sprat::cpu {

template <class Base>
struct WithMmla : Base {
  using Words = typename Base::Words;
  using Accumulators = typename Base::Accumulators;
  using Input = typename Base::Input;
  static constexpr bool kPairsTokens = true;

  // Two steps of four channels become the first two channels, and the last two.
  template <int Vectors>
  SPRAT_INLINE static void pair_steps(Words (*panel)[Vectors], int steps) {
    for (int step = 0; step < steps; step += 2) {
      SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Words first = panel[step][v], second = panel[step + 1][v];
        panel[step][v] = vzip1q_u32(first, second), panel[step + 1][v] = vzip2q_u32(first, second);
      }
    }
  }

  // sums = x panel. With an odd count of tokens, the last is paired with itself.
  template <int Tokens, int Vectors>
  SPRAT_INLINE static void multiply_pairs(Accumulators (&sums)[Tokens][Vectors], const Input* x,
                                          const Words (*panel)[Vectors], int steps) {
    constexpr int kPairs = ceil_div(Tokens, 2);
    Accumulators squares[kPairs][Vectors][2] = {};
    for (int step = 0; step < steps; step += 2, x += 2 * Base::kOperandDepth) {
      Words inputs[kPairs];
      SPRAT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const int second = at_most(2 * pair + 1, Tokens - 1);
        inputs[pair] = vcombine_u32(load_vector<uint32x2_t>(x + 2 * pair * kTileK),
                                    load_vector<uint32x2_t>(x + second * kTileK));
      }
      SPRAT_UNROLL for (int half = 0; half < 2; ++half) {
        SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Words weights = panel[step + half][v];
          SPRAT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
            squares[pair][v][half] = Base::mmla(squares[pair][v][half], weights, inputs[pair]);
            keep_in_order(squares[pair][v][half]);
          }
        }
      }
    }
    SPRAT_UNROLL for (int t = 0; t < Tokens; ++t) {
      SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Words low = Words(squares[t / 2][v][0]), high = Words(squares[t / 2][v][1]);
        sums[t][v] = Accumulators(t % 2 ? vuzp2q_u32(low, high) : vuzp1q_u32(low, high));
      }
    }
  }
};

}  // namespace sprat::cpu
