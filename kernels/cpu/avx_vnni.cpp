#include "cpu/byte_quads.h"
#include "cpu/gemm.h"

namespace sprat::cpu {

Gemm* const kAvxVnniIntegers = gemm_of_integers<ByteQuads<8, 16>>;

}  // namespace sprat::cpu
