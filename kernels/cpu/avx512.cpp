#include "cpu/gemm.h"

namespace sprat::cpu {

Gemm* const kAvx512Floats = gemm_of_floats<FloatLanes<16, 32>>;

}  // namespace sprat::cpu
