#include "cpu/formats.h"
#include "cpu/x86/bf16_pairs.h"

namespace sprat::cpu {

GemmFor* const kAvx512Bf16 = gemm_of_floats<Bf16Pairs>;

}  // namespace sprat::cpu
