// Inputs are staged in the workspace as [K tile][token][input], a batch of tokens at a
// time, so that the inner loop reads them at fixed offsets whatever their stride and type.
#pragma once

#include "cpu/rotation.h"
#include "numeric/nvfp4.h"
#include "numeric/row_tiles.h"

namespace sprat::cpu {

constexpr int kTileK = 128;
constexpr int kBatchTokens = 288;
constexpr int kTokenPadding = 16;  // A matrix unit reads this many rows, whatever it keeps.

SPRAT_INLINE int64_t staged_input_bytes(const SpratProblem& problem) {
  return (at_most(problem.m, kBatchTokens) + kTokenPadding) * round_up(problem.weight.k, kTileK) *
         sizeof(float);
}

// The scales of FP8 blocks follow the inputs, one for each token's K tile and in the same order.
SPRAT_INLINE int64_t staging_bytes(const SpratProblem& problem) {
  static_assert(kFp8Block == kTileK);
  const int64_t bytes = staged_input_bytes(problem);
  return bytes + bytes / kTileK * has_fp8_block_activations(problem.weight);
}

// What the epilogue needs of it.
struct StagedToken {
  int32_t sum;  // Of its inputs, if they are integers.
  float scale;
};

// Zeros past the end of the token.
SPRAT_INLINE void load_k_tile(float (&values)[kTileK], const SpratProblem& problem, int64_t token,
                              int64_t k) {
  const int inputs = at_most(problem.weight.k - k, kTileK), element = problem.element;
  const int64_t first = token_of_row(problem, token) * problem.x_stride + k;
  const void* x = problem.x;
  if (const int quantized = token_element(problem.weight)) {
    const FloatFields fields = fields_of(quantized);
    const uint8_t* codes = static_cast<const uint8_t*>(x) + first;
    for (int i = 0; i < inputs; ++i)
      values[i] = narrow_to_float<float>(uint32_t{codes[i]} << 24, fields);
  } else {
    for (int i = 0; i < inputs; ++i) values[i] = load_float(x, element, first + i);
    rotate(values, inputs, problem.rotation, element);
  }
  for (int i = inputs; i < kTileK; ++i) values[i] = 0;
}

// Returns its scale.
SPRAT_INLINE float quantize_fp8_block(float (&values)[kFp8Block]) {
  const TokenScale block(largest_bits<kFp8Block>(values), SPRAT_E4M3);
  for (float& value : values) {
    const uint32_t code = block.code(value, SPRAT_E4M3);
    value = narrow_to_float<float>(code << 24, fields_of(SPRAT_E4M3));
  }
  return block.scale;
}

// `tokens` is how many share each K tile.
template <class Isa>
StagedToken stage_integers(const SpratProblem& problem, int64_t token, typename Isa::Input* to,
                           int tokens) {
  int32_t sum = 0;
  for (int64_t k = 0; k < problem.weight.k; k += kTileK, to += tokens * kTileK) {
    const int inputs = at_most(problem.weight.k - k, kTileK);
    const int8_t* codes = static_cast<const int8_t*>(problem.x) + token * problem.x_stride + k;
    for (int i = 0; i < inputs; ++i) to[Isa::slot(i)] = Isa::stage(codes[i]), sum += codes[i];
    for (int i = inputs; i < kTileK; ++i) to[Isa::slot(i)] = 0;
  }
  return {sum, problem.epilogue.token_scales[token]};
}

template <class Isa>
StagedToken stage_floats(const SpratProblem& problem, int64_t token, typename Isa::Input* to,
                         int tokens, float factor, float* block_scales) {
  const SpratWeight& weight = problem.weight;
  float values[kTileK];
  uint32_t largest = 0;
  for (int64_t k = 0; has_nvfp4_activations(weight) && k < weight.k; k += kTileK) {
    load_k_tile(values, problem, token, k);
    largest = at_least(largest, largest_bits<kTileK>(values));
  }
  const TokenScale nvfp4 = nvfp4_token_scale(largest, problem.fixed_scale);
  for (int64_t k = 0; k < weight.k; k += kTileK, to += tokens * kTileK) {
    load_k_tile(values, problem, token, k);
    if (has_mx_activations(weight)) {
      for (int i = 0; i < kTileK; i += kMxBlock)
        quantize_mx_block(values + i, weight.activation.element);
    } else if (has_nvfp4_activations(weight)) {
      for (int i = 0; i < kTileK; i += kNvfp4Block) quantize_nvfp4_block(values + i, nvfp4);
    } else if (has_fp8_block_activations(weight)) {
      block_scales[k / kTileK * tokens] = quantize_fp8_block(values);
    }
    for (int i = 0; i < kTileK; ++i) to[i] = Isa::stage(values[i] * factor);
  }
  if (has_nvfp4_activations(weight)) return {0, nvfp4.scale};
  return {0, problem.epilogue.token_scales ? problem.epilogue.token_scales[token] : 1};
}

}  // namespace sprat::cpu
