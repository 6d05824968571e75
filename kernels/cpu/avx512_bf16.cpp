#include "cpu/bf16_pairs.h"
#include "cpu/gemm.h"

namespace sprat::cpu {

Gemm* const kAvx512Bf16 = gemm_of_floats<Bf16Pairs>;

}  // namespace sprat::cpu
