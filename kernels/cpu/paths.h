// One entry point for each instruction set. Each is the loop of gemm.h under other compiler flags.
#pragma once

#include "abi/sprat.h"
#include "numeric/basics.h"

namespace sprat::cpu {

// Inputs are staged in the workspace as [block of inputs][token][input], a batch of tokens at a
// time, so that the inner loop reads them at fixed offsets whatever their stride and type.
constexpr int kBlockInputs = 128;
constexpr int kBatchTokens = 288;
constexpr int kTokenPadding = 16;  // A matrix unit reads this many rows, whatever it keeps.

SPRAT_INLINE int64_t staging_bytes(const SpratProblem& problem) {
  return round_up(at_most(problem.m, kBatchTokens), kTokenPadding) *
         round_up(problem.weight.k, kBlockInputs) * sizeof(float);
}

using Gemm = void(const SpratProblem& problem, void* workspace, const SpratContext& context);
Gemm gemm_portable, gemm_avx2, gemm_avx512, gemm_avx512_bf16, gemm_amx;

}  // namespace sprat::cpu
