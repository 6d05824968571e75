#include "cpu/gemm.h"

namespace sprat::cpu {

void gemm_avx512(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  gemm<FloatLanes<16, 32>>(problem, workspace, context);
}

}  // namespace sprat::cpu
