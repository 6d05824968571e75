#include "cpu/bf16_pairs.h"
#include "cpu/gemm.h"

namespace sprat::cpu {

void gemm_avx512_bf16(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  if (problem.element != SPRAT_BF16) return gemm_avx512(problem, workspace, context);
  gemm<Bf16Pairs>(problem, workspace, context);
}

}  // namespace sprat::cpu
