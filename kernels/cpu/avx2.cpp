#include "cpu/gemm.h"

namespace sprat::cpu {

void gemm_avx2(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  gemm<FloatLanes<8, 16>>(problem, workspace, context);
}

}  // namespace sprat::cpu
