// BFDOT and BFMMLA round their sums to odd, and take subnormals as zero.
#include "cpu/arm/mmla.h"
#include "cpu/formats.h"

namespace sprat::cpu {
namespace {

// The bf16 values of 32 codes, as a table of their low bytes and one of their high ones.
struct SplitTable {
  uint8_t low[32], high[32];

  explicit constexpr SplitTable(auto value_of) {
    for (int code = 0; code < 32; ++code) {
      const auto bits = __builtin_bit_cast(uint32_t, float(value_of(code)));
      low[code] = bits >> 16, high[code] = bits >> 24;
    }
  }
};

constexpr SplitTable kDifferences([](int code) { return code - 16; });
constexpr SplitTable kE2m1([](int code) {
  constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -kSizes[code % 8] : kSizes[code % 8];
});

struct NeonPairs : PairLanes<4, 32> {
  SPRAT_INLINE static Operand int4_operand(Words words, Words zeros, int step) {
    return pairs<uint8x16x2_t>(kDifferences, nibbles(words, step) + uint8x16_t(zeros), step);
  }

  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    return pairs<uint8x16_t>(kE2m1, nibbles(words, step), step);
  }

  SPRAT_INLINE static Floats multiply_add(Floats accumulators, Operand weights, const Input* x) {
    const bfloat16x4_t inputs = bfloat16x4_t(int32x2_t{load_vector<int32_t>(x), 0});
    return vbfdotq_lane_f32(accumulators, bfloat16x8_t(weights), inputs, 0);
  }

  SPRAT_INLINE static Floats mmla(Floats accumulators, Words weights, Words inputs) {
    return vbfmmlaq_f32(accumulators, bfloat16x8_t(weights), bfloat16x8_t(inputs));
  }

 private:
  SPRAT_INLINE static uint8x16_t nibbles(Words words, int step) {
    return step % 2 ? uint8x16_t(words) >> 4 : uint8x16_t(words) & 15;
  }

  SPRAT_INLINE static uint8x16_t bytes(uint8x16_t table, uint8x16_t codes) {
    return vqtbl1q_u8(table, codes);
  }
  SPRAT_INLINE static uint8x16_t bytes(uint8x16x2_t table, uint8x16_t codes) {
    return vqtbl2q_u8(table, codes);
  }

  // A row's first four inputs are in its even bytes.
  template <class Table>
  SPRAT_INLINE static Operand pairs(const SplitTable& table, uint8x16_t codes, int step) {
    const uint8x16_t low = bytes(load_vector<Table>(table.low), codes);
    const uint8x16_t high = bytes(load_vector<Table>(table.high), codes);
    return Operand(step < 2 ? vtrn1q_u8(low, high) : vtrn2q_u8(low, high));
  }
};

}  // namespace

GemmFor* const kNeonBf16 = gemm_of_floats<WithMmla<NeonPairs>>;

}  // namespace sprat::cpu
