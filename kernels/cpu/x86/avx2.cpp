#include <immintrin.h>

#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

// Zero points come off four codes at a time. A shuffle then lifts one signed byte to the top of its
// lane, and the inputs are scaled down to match.
struct ByteLanes : FloatLanes<8, 16> {
  static constexpr float kInt4InputFactor = 0x1p-24f;

  SPRAT_INLINE static Words int4_zeros(Words zeros) { return zeros * 0x01010101; }

  SPRAT_INLINE static Operand int4_operand(Words words, Words zeros, int step) {
    return lifted(_mm256_sub_epi8(nibbles(words, step), __m256i(zeros)), step);
  }

  // Doubled, its values are integers.
  static constexpr float kE2m1InputFactor = kInt4InputFactor / 2;

  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    const __m128i doubled = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    return lifted(_mm256_shuffle_epi8(_mm256_set_m128i(doubled, doubled), nibbles(words, step)),
                  step);
  }

  SPRAT_INLINE static Operand look_up(const float* table, Words indices) {
    const auto in_half = [&](int first) {
      return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + first), __m256i(indices));
    };
    return _mm256_blendv_ps(in_half(0), in_half(8), __m256(indices << 28));
  }

 private:
  SPRAT_INLINE static __m256i nibbles(Words words, int step) {
    return __m256i(words >> step / 2 % 2 * 4 & 0x0f0f0f0f);
  }

  SPRAT_INLINE static Operand lifted(__m256i bytes, int step) {
    const int byte = step / 4 + 2 * (step % 2);
    const Words lift = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, __m256i(lift)));
  }
};

// In 16-bit lanes, because the multiply of bytes saturates. A step takes the even or the odd bytes.
struct ShortPairs : IntegerLanes<8, 16> {
  static constexpr int kOperandDepth = 2;

  using Input = int16_t;

  SPRAT_INLINE static int slot(int input) {
    return (input & ~3) | (input & 1) << 1 | (input >> 1 & 1);
  }

  SPRAT_INLINE static Operand operand(auto bytes_of_quad, int step) {
    const Words bytes = bytes_of_quad(step / 2);
    return step % 2 ? Words(_mm256_srli_epi16(__m256i(bytes), 8)) : bytes & 0x00ff00ff;
  }

  SPRAT_INLINE static Accumulators multiply_add(Accumulators accumulators, Operand weights,
                                                const Input* x) {
    return accumulators + Accumulators(_mm256_madd_epi16(
                              __m256i(weights), _mm256_set1_epi32(load_vector<int32_t>(x))));
  }
};

}  // namespace

GemmFor* const kAvx2Floats = gemm_of_floats<ByteLanes>;
GemmFor* const kAvx2Integers = gemm_of_integers<ShortPairs>;

}  // namespace sprat::cpu
