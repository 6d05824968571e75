#include "cpu/formats.h"

namespace sprat::cpu {

GemmFor* const kPortableFloats = gemm_of_floats<FloatLanes<4, 16>>;
GemmFor* const kPortableIntegers = gemm_of_integers<IntegerLanes<4, 16>>;

}  // namespace sprat::cpu
