#include "cpu/formats.h"
#include "cpu/x86/byte_quads.h"

namespace sprat::cpu {

GemmFor* const kAvx512VnniIntegers = gemm_of_integers<ByteQuads<16, 32>>;

}  // namespace sprat::cpu
