#include <immintrin.h>

#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

struct TableLanes : FloatLanes<16, 32> {
  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    constexpr Floats kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(__m512i(words >> nibble_bit(step, false)), kValues);
  }

  SPRAT_INLINE static Operand look_up(const float* table, Words indices) {
    return _mm512_permutexvar_ps(__m512i(indices), _mm512_loadu_ps(table));
  }
};

}  // namespace

GemmFor* const kAvx512Floats = gemm_of_floats<TableLanes>;

}  // namespace sprat::cpu
