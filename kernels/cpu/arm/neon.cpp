// What every 64-bit Arm processor has.
#include <arm_neon.h>

#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

// Four-bit codes are decoded as bytes, sixteen at a time, and one of each lane is then converted.
struct NeonFloats : FloatLanes<4, 32> {
  SPRAT_INLINE static Words int4_zeros(Words zeros) { return zeros * 0x01010101; }

  SPRAT_INLINE static Operand int4_operand(Words words, Words zeros, int step) {
    return vcvtq_n_f32_s32(at_top(nibbles(words, step) - uint8x16_t(zeros), step), 24);
  }

  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    constexpr int8x16_t kHalves = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return vcvtq_n_f32_s32(at_top(uint8x16_t(vqtbl1q_s8(kHalves, nibbles(words, step))), step), 25);
  }

  SPRAT_INLINE static Operand look_up(const float* table, Words indices) {
    const Words bytes = (indices & 15) * 0x04040404 + 0x03020100;
    return Operand(vqtbl4q_u8(load_vector<uint8x16x4_t>(table), uint8x16_t(bytes)));
  }

 private:
  SPRAT_INLINE static uint8x16_t nibbles(Words words, int step) {
    return nibble_bit(step, false) % 8 ? uint8x16_t(words) >> 4 : uint8x16_t(words) & 15;
  }

  // An index that is out of range gives a zero.
  SPRAT_INLINE static int32x4_t at_top(uint8x16_t bytes, int step) {
    const Words picks = (Words{0, 4, 8, 12} + nibble_bit(step, false) / 8) << 24 | 0xffffff;
    return int32x4_t(vqtbl1q_u8(bytes, uint8x16_t(picks)));
  }
};

}  // namespace

GemmFor* const kNeonFloats = gemm_of_floats<NeonFloats>;
GemmFor* const kNeonIntegers = gemm_of_integers<IntegerLanes<4, 32>>;

}  // namespace sprat::cpu
