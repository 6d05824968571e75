#include "cpu/byte_quads.h"
#include "cpu/gemm.h"

namespace sprat::cpu {

Gemm* const kAvx512VnniIntegers = gemm_of_integers<ByteQuads<16, 32>>;

}  // namespace sprat::cpu
