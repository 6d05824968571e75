#include <immintrin.h>

#include "cpu/gemm.h"

namespace sprat::cpu {
namespace {

// Decoding is what limits few tokens here, so zero points come off four codes at a time. A shuffle
// then lifts one signed byte to the top of its lane, and the inputs are scaled down to match.
struct ByteLanes : FloatLanes<8, 16> {
  SPRAT_INLINE static Input stage(const void* x, int element, int64_t index) {
    return load_float(x, element, index) * 0x1p-24f;
  }

  SPRAT_INLINE static Zeros prepare_zeros(Ints zeros) { return zeros * 0x01010101; }

  SPRAT_INLINE static Operand decode(Words words, Zeros zeros, int step) {
    const int nibble = step / 2 % 2, byte = step / 4 + 2 * (step % 2);
    const __m256i bytes =
        _mm256_sub_epi8(__m256i(words >> 4 * nibble & 0x0f0f0f0f), __m256i(zeros));
    const Words lift = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, __m256i(lift)));
  }
};

}  // namespace

void gemm_avx2(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  gemm<ByteLanes>(problem, workspace, context);
}

}  // namespace sprat::cpu
