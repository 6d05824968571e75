#include "cpu/byte_quads.h"
#include "cpu/formats.h"

namespace sprat::cpu {

GemmFor* const kAvxVnniIntegers = gemm_of_integers<ByteQuads<8, 16>>;

}  // namespace sprat::cpu
