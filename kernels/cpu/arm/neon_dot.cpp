#include <arm_neon.h>

#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

// SDOT has no form for unsigned weights, so they lose their top bit's worth.
struct SignedQuads : QuadLanes<4, 32> {
  static constexpr int kWeightShift = 128;

  SPRAT_INLINE static Operand operand(auto bytes_of_quad, int step) {
    return bytes_of_quad(step) ^ 0x80808080;
  }

  SPRAT_INLINE static Words multiply_add(Words accumulators, Operand weights, const Input* x) {
    const int8x8_t inputs = int8x8_t(int32x2_t{load_vector<int32_t>(x), 0});
    return Words(vdotq_lane_s32(int32x4_t(accumulators), int8x16_t(weights), inputs, 0));
  }
};

}  // namespace

GemmFor* const kNeonDotIntegers = gemm_of_integers<SignedQuads>;

}  // namespace sprat::cpu
