// Intel's matrix unit. A decoded panel is already laid out as its B operand.
#include "cpu/formats.h"
#include "cpu/x86/bf16_pairs.h"
#include "cpu/x86/byte_quads.h"

namespace sprat::cpu {
namespace {

template <class Base>
struct Amx : Base {
  using Input = typename Base::Input;
  using Operand = typename Base::Operand;
  static constexpr int kMatrixTokens = kTokenPadding, kDirectTokens = 2;
  static constexpr int kMatrixInputs = 64 / sizeof(Input);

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

// Tile numbers must be literals.
#define SPRAT_MULTIPLY(vector, tile)          \
  _tile_loadd(tile, panel + vector, kStride); \
  if constexpr (sizeof(Input) == 1) {         \
    _tile_dpbsud(vector, 4, tile);            \
  } else {                                    \
    _tile_dpbf16ps(vector, 4, tile);          \
  }

  // accumulators = x panel, for 16 tokens and a strip.
  SPRAT_INLINE static void multiply_matrices(typename Base::Accumulators (*accumulators)[4],
                                             const Input* x, const Operand* panel, int inputs) {
    constexpr int kXStride = kTileK * sizeof(Input), kStride = 4 * sizeof(Operand);
    asm volatile("" ::: "memory");  // GCC does not know that tile loads read memory.
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int input = 0; input < inputs;
         input += kMatrixInputs, panel += 4 * kMatrixInputs / Base::kOperandDepth) {
      _tile_loadd(4, x + input, kXStride);
      SPRAT_MULTIPLY(0, 5);
      SPRAT_MULTIPLY(1, 6);
      SPRAT_MULTIPLY(2, 7);
      SPRAT_MULTIPLY(3, 5);
    }
    _tile_stored(0, &accumulators[0][0], kStride);
    _tile_stored(1, &accumulators[0][1], kStride);
    _tile_stored(2, &accumulators[0][2], kStride);
    _tile_stored(3, &accumulators[0][3], kStride);
  }
};

}  // namespace

GemmFor* const kAmxBf16 = gemm_of_floats<Amx<Bf16Pairs>>;
GemmFor* const kAmxIntegers = gemm_of_integers<Amx<ByteQuads<16, 32>>>;

}  // namespace sprat::cpu
