#include "cpu/byte_quads.h"
#include "cpu/formats.h"

namespace sprat::cpu {

GemmFor* const kAvx512VnniIntegers = gemm_of_integers<ByteQuads<16, 32>>;

}  // namespace sprat::cpu
