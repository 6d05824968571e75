#include "cpu/bf16_pairs.h"
#include "cpu/formats.h"

namespace sprat::cpu {

GemmFor* const kAvx512Bf16 = gemm_of_floats<Bf16Pairs>;

}  // namespace sprat::cpu
