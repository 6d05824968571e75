#include "cpu/gemm.h"

namespace sprat::cpu {

Gemm* const kPortableFloats = gemm_of_floats<FloatLanes<4, 16>>;
Gemm* const kPortableIntegers = gemm_of_integers<IntegerLanes<4, 16>>;

}  // namespace sprat::cpu
