// Quantizes x into the workspace, for formats whose activations have a scale for each block.
#pragma once

#include "numeric/nvfp4.h"
#include "rocm/activations.h"
#include "rocm/gemm.h"

namespace sprat::rocm {

// FP8 becomes codes. MX and NVFP4 values stay in x's type, times their blocks' scales.
struct BlockActivations {
  int64_t row_inputs, value_bytes = 0, scale_bytes = 0;

  SPRAT_INLINE explicit BlockActivations(const SpratProblem& problem)
      : row_inputs(round_up(problem.weight.k, kTileK)) {
    if (!has_block_activations(problem.weight)) return;
    const bool is_fp8_block = has_fp8_block_activations(problem.weight);
    const int64_t scales =
        is_fp8_block ? row_inputs / kFp8Block : has_nvfp4_activations(problem.weight);
    value_bytes = problem.m * row_inputs * (is_fp8_block ? 1 : 2);
    scale_bytes = round_up(problem.m * scales * int64_t{sizeof(float)}, 64);
  }

  int64_t bytes() const { return value_bytes + scale_bytes; }
};

template <int Count>
SPRAT_DEVICE void load_block(float (&values)[Count], const SpratProblem& problem, int64_t token,
                             int64_t first) {
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; at += kRowInputs) {
    InputToken::of(problem, token).load_row(values + at, first + at);
  }
}

template <int Count>
SPRAT_DEVICE void store_block(uint16_t* to, const float (&values)[Count], int element) {
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; ++at) to[at] =
      float_to_half(values[at], element);
}

// A thread takes a block.
static SPRAT_KERNEL void quantize_to_mx(SpratProblem problem, uint16_t* to) {
  const int64_t row_inputs = BlockActivations(problem).row_inputs;
  const int64_t first = (int64_t{cta_index()} * kThreads + thread_index()) * kMxBlock;
  if (first >= problem.m * row_inputs) return;
  float values[kMxBlock];
  load_block(values, problem, first / row_inputs, first % row_inputs);
  quantize_mx_block(values, problem.weight.activation.element);
  store_block(to + first, values, problem.element);
}

// A CTA takes a token.
static SPRAT_KERNEL void quantize_to_nvfp4(SpratProblem problem, uint16_t* to, float* scales) {
  const int64_t token = cta_index(), row_inputs = BlockActivations(problem).row_inputs;
  const TokenScale scale =
      nvfp4_token_scale(largest_in_token(InputToken::of(problem, token)), problem.fixed_scale);
  if (thread_index() == 0) scales[token] = scale.scale;
  for (int64_t first = thread_index() * kNvfp4Block; first < row_inputs;
       first += kThreads * kNvfp4Block) {
    float values[kNvfp4Block];
    load_block(values, problem, token, first);
    quantize_nvfp4_block(values, scale);
    store_block(to + token * row_inputs + first, values, problem.element);
  }
}

// Neighbouring threads share a block, so that their loads are too.
static SPRAT_KERNEL void quantize_to_fp8_blocks(SpratProblem problem, uint64_t* to, float* scales) {
  constexpr int kBlockThreads = kFp8Block / kRowInputs;
  SPRAT_SHARED uint32_t of_blocks[kThreads / kBlockThreads];
  uint32_t& largest = of_blocks[thread_index() / kBlockThreads];
  const int64_t row_inputs = BlockActivations(problem).row_inputs;
  const int64_t index = int64_t{cta_index()} * kThreads + thread_index(),
                first = index * kRowInputs;
  const bool is_real = first < problem.m * row_inputs, leads = index % kBlockThreads == 0;
  float values[kRowInputs] = {};
  if (is_real) load_block(values, problem, first / row_inputs, first % row_inputs);
  if (leads) largest = 0;
  sync_cta();
  raise_atomically(largest, largest_bits<kRowInputs>(values));
  sync_cta();
  if (!is_real) return;
  const TokenScale scale(largest, SPRAT_E4M3);
  if (leads) scales[index / kBlockThreads] = scale.scale;
  uint64_t codes = 0;
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
    codes |= uint64_t{scale.code(values[at], SPRAT_E4M3)} << 8 * at;
  }
  to[index] = codes;
}

// Points the GEMM at the result.
inline void quantize_blocks(Gemm& gemm, uint8_t* workspace, const SpratContext& context) {
  const SpratProblem problem = gemm.problem;
  const BlockActivations room(problem);
  const int64_t inputs = problem.m * room.row_inputs;
  auto* halves = reinterpret_cast<uint16_t*>(workspace);
  auto* scales = reinterpret_cast<float*>(workspace + room.value_bytes);
  gemm.problem.x = workspace, gemm.problem.x_stride = room.row_inputs;
  if (has_mx_activations(problem.weight)) {
    launch(quantize_to_mx, ceil_div(inputs / kMxBlock, kThreads), context, problem, halves);
  } else if (has_nvfp4_activations(problem.weight)) {
    launch(quantize_to_nvfp4, problem.m, context, problem, halves, scales);
    gemm.problem.epilogue.token_scales = scales;
  } else {
    launch(quantize_to_fp8_blocks, ceil_div(inputs / kRowInputs, kThreads), context, problem,
           reinterpret_cast<uint64_t*>(workspace), scales);
    gemm.input_block_scales = scales;
  }
}

}  // namespace sprat::rocm
