// bf16 inputs on Intel's matrix unit. A decoded panel is already laid out as its B operand.
#include "cpu/bf16_pairs.h"
#include "cpu/gemm.h"

namespace sprat::cpu {
namespace {

struct Amx : Bf16Pairs {
  static constexpr int kMatrixTokens = kTokenPadding;
  static constexpr int kMatrixInputs = 32;

  // All eight tile registers as 16 rows of 64 bytes, for as long as this lives.
  struct ThreadScope {
    ThreadScope() {
      struct alignas(64) Configuration {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
      };
      static constexpr Configuration kConfiguration;
      _tile_loadconfig(&kConfiguration);
    }
    ~ThreadScope() { _tile_release(); }
  };

  // sums = x panel, for 16 tokens and a strip. Tile numbers must be literals.
  SPRAT_INLINE static void multiply_matrices(Sums (*sums)[4], const Input* x, const Operand* panel,
                                             int inputs) {
    constexpr int kXStride = kBlockInputs * sizeof(Input), kStride = 4 * sizeof(Operand);
    asm volatile("" ::: "memory");  // GCC does not know that tile loads read memory.
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int input = 0; input < inputs; input += kMatrixInputs, panel += 4 * kMatrixInputs / 2) {
      _tile_loadd(4, x + input, kXStride);
      _tile_loadd(5, panel, kStride);
      _tile_dpbf16ps(0, 4, 5);
      _tile_loadd(6, panel + 1, kStride);
      _tile_dpbf16ps(1, 4, 6);
      _tile_loadd(7, panel + 2, kStride);
      _tile_dpbf16ps(2, 4, 7);
      _tile_loadd(5, panel + 3, kStride);
      _tile_dpbf16ps(3, 4, 5);
    }
    _tile_stored(0, &sums[0][0], kStride);
    _tile_stored(1, &sums[0][1], kStride);
    _tile_stored(2, &sums[0][2], kStride);
    _tile_stored(3, &sums[0][3], kStride);
  }
};

}  // namespace

void gemm_amx(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  if (problem.element != SPRAT_BF16) return gemm_avx512(problem, workspace, context);
  gemm<Amx>(problem, workspace, context);
}

}  // namespace sprat::cpu
