#include "cpu/arm/mmla.h"
#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

struct MixedQuads : QuadLanes<4, 32> {
  SPRAT_INLINE static Words multiply_add(Words accumulators, Operand weights, const Input* x) {
    const int8x8_t inputs = int8x8_t(int32x2_t{load_vector<int32_t>(x), 0});
    return Words(vusdotq_lane_s32(int32x4_t(accumulators), uint8x16_t(weights), inputs, 0));
  }

  SPRAT_INLINE static Words mmla(Words accumulators, Words weights, Words inputs) {
    return Words(vusmmlaq_s32(int32x4_t(accumulators), uint8x16_t(weights), int8x16_t(inputs)));
  }
};

}  // namespace

GemmFor* const kNeonI8mmIntegers = gemm_of_integers<WithMmla<MixedQuads>>;

}  // namespace sprat::cpu
