#include "cpu/gemm.h"

namespace sprat::cpu {

void gemm_portable(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  gemm<FloatLanes<4, 16>>(problem, workspace, context);
}

}  // namespace sprat::cpu
