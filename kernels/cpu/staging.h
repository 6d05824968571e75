// Inputs are staged in the workspace as [K tile][token][input], a batch of tokens at a
// time, so that the inner loop reads them at fixed offsets whatever their stride and type.
#pragma once

#include <type_traits>

#include "numeric/stored.h"

namespace sprat::cpu {

constexpr int kTileK = 128;
constexpr int kBatchTokens = 288;
constexpr int kTokenPadding = 16;  // A matrix unit reads this many rows, whatever it keeps.

SPRAT_INLINE int64_t staging_bytes(const SpratProblem& problem) {
  return (at_most(problem.m, kBatchTokens) + kTokenPadding) * round_up(problem.weight.k, kTileK) *
         sizeof(float);
}

// Returns the sum of the token's inputs, if they are integers.
template <class Decoder>
int32_t stage_token(const SpratProblem& problem, int64_t token, typename Decoder::Lanes::Input* to,
                    int64_t k_tile_stride) {
  using Isa = typename Decoder::Lanes;
  const int element = problem.element, rounded = token_element(problem.weight);
  const FloatFields fields = fields_of(rounded);
  const void* x = problem.x;
  int32_t sum = 0;
  for (int64_t k = 0; k < problem.weight.k; k += kTileK, to += k_tile_stride) {
    const int inputs = at_most(problem.weight.k - k, kTileK);
    const int64_t first = token * problem.x_stride + k;
    if constexpr (Decoder::kOffset != 0) {
      const int8_t* codes = static_cast<const int8_t*>(x) + first;
      for (int i = 0; i < inputs; ++i) to[Isa::slot(i)] = Isa::stage(codes[i]), sum += codes[i];
    } else if (rounded) {
      const uint8_t* codes = static_cast<const uint8_t*>(x) + first;
      for (int i = 0; i < inputs; ++i) {
        to[i] = Isa::stage(narrow_to_float<float>(uint32_t{codes[i]} << 24, fields));
      }
    } else {
      float values[kTileK] = {};
      for (int i = 0; i < inputs; ++i) values[i] = load_float(x, element, first + i);
      for (int i = 0; has_mx_activations(problem.weight) && i < inputs; i += kMxBlock) {
        quantize_mx_block(values + i, problem.weight.activation.element);
      }
      for (int i = 0; i < inputs; ++i) to[i] = Isa::stage(values[i] * Decoder::kInputFactor);
    }
    for (int i = inputs; i < kTileK; ++i) to[Isa::slot(i)] = 0;
  }
  return sum;
}

}  // namespace sprat::cpu
