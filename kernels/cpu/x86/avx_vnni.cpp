#include "cpu/formats.h"
#include "cpu/x86/byte_quads.h"

namespace sprat::cpu {

GemmFor* const kAvxVnniIntegers = gemm_of_integers<ByteQuads<8, 16>>;

}  // namespace sprat::cpu
