// Instruction-set traits in the compiler's generic vectors, which those for real ones refine.
#pragma once

#include "cpu/layout.h"

#define SPRAT_UNROLL _Pragma("GCC unroll 8")

namespace sprat::cpu {

// Left to itself, GCC regroups an unrolled tile by accumulator and runs out of registers.
template <class Vector>
SPRAT_INLINE void keep_in_order([[maybe_unused]] Vector& vector) {
#ifdef __x86_64__
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#endif
}

// Each set of traits adds the types Sums, Operand and Input, `stage` to make an Input, `operand` to
// make one step's weights, and `multiply_add`.
template <int Lanes, int Registers>
struct Vectors {
  static constexpr int kLanes = Lanes;
  static constexpr int kRegisters = Registers;
  static constexpr int kOperandDepth = 1;  // Inputs that one multiply consumes.
  static constexpr int kMatrixTokens = 0;  // Rows of a matrix unit, if there is one.
  static constexpr bool kPairsTokens = false;
  // Up to this many tokens, weights are decoded in registers as they are used. For more, a run is
  // decoded once into a panel. With few lanes, more tokens would leave the decoder no registers.
  static constexpr int kDirectTokens = Lanes > 4 ? 4 : 2;

  struct ThreadScope {};

  using Floats = typename VectorOf<float, Lanes>::type;
  using Words = typename VectorOf<uint32_t, Lanes>::type;
  using Ints = typename VectorOf<int32_t, Lanes>::type;

  // Where an input is staged among its neighbours.
  SPRAT_INLINE static int slot(int input) { return input; }
};

// Multiplies in fp32.
template <int Lanes, int Registers>
struct FloatLanes : Vectors<Lanes, Registers> {
  using Words = typename Vectors<Lanes, Registers>::Words;
  using Ints = typename Vectors<Lanes, Registers>::Ints;
  using Accumulators = typename Vectors<Lanes, Registers>::Floats;
  using Operand = Accumulators;
  using Input = float;

  SPRAT_INLINE static Input stage(float input) { return input; }

  SPRAT_INLINE static Operand operand(auto weights_of_input, int step) {
    return weights_of_input(step);
  }

  SPRAT_INLINE static Accumulators multiply_add(Accumulators accumulators, Operand weights,
                                                const Input* x) {
    return accumulators + weights * *x;
  }

  SPRAT_INLINE static Accumulators widen(Words word, FloatFields fields) {
    return narrow_to_float<Accumulators>(word, fields);
  }

  // int4 weights have a decoder in each set of traits, since there it is what limits few tokens.
  static constexpr float kInt4InputFactor = 1;

  SPRAT_INLINE static Words int4_zeros(Words zeros) { return zeros; }

  SPRAT_INLINE static Operand int4_operand(Words words, Words zeros, int step) {
    return __builtin_convertvector(Ints((words >> nibble_bit(step, false) & 15) - zeros),
                                   Accumulators);
  }

  // So have E2M1 weights, which are best looked up.
  static constexpr float kE2m1InputFactor = 1;

  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    return widen(words << (28 - nibble_bit(step, false)), fields_of(SPRAT_E2M1));
  }

  // By the low four bits of each index.
  SPRAT_INLINE static Operand look_up(const float* table, Words indices) {
    Operand values;
    for (int lane = 0; lane < Lanes; ++lane) values[lane] = table[indices[lane] & 15];
    return values;
  }
};

// Multiplies pairs of bf16 inputs. Nothing is rounded first: every decoded weight is exact in bf16,
// and the accumulators are fp32.
template <int Lanes, int Registers>
struct PairLanes : FloatLanes<Lanes, Registers> {
  static constexpr int kOperandDepth = 2;

  using Words = typename FloatLanes<Lanes, Registers>::Words;
  using Operand = Words;
  using Input = uint16_t;

  SPRAT_INLINE static Input stage(float input) { return bits_as<uint32_t>(input) >> 16; }

  SPRAT_INLINE static Operand operand(auto weights_of_input, int step) {
    return Words(weights_of_input(2 * step)) >> 16 | Words(weights_of_input(2 * step + 1));
  }

  // 16 - zero in every byte: adding a code gives an index into a table of -16 to 15.
  SPRAT_INLINE static Words int4_zeros(Words zeros) { return (16 - zeros) * 0x01010101; }
};

// Multiplies unsigned bytes of weights by signed inputs. Sums may wrap: the true one fits.
template <int Lanes, int Registers>
struct IntegerLanes : Vectors<Lanes, Registers> {
  using Accumulators = typename Vectors<Lanes, Registers>::Words;
  using Operand = Accumulators;
  using Input = int32_t;
  static constexpr int kWeightShift = 0;  // What `operand` takes off each weight.

  SPRAT_INLINE static int stage(int8_t input) { return input; }

  SPRAT_INLINE static Operand operand(auto bytes_of_quad, int step) {
    return bytes_of_quad(step / 4) >> step % 4 * 8 & 255;
  }

  SPRAT_INLINE static Accumulators multiply_add(Accumulators accumulators, Operand weights,
                                                const Input* x) {
    return accumulators + weights * uint32_t(*x);
  }
};

// The same on a dot product, which takes four inputs a lane.
template <int Lanes, int Registers>
struct QuadLanes : IntegerLanes<Lanes, Registers> {
  static constexpr int kOperandDepth = 4;

  using Operand = typename IntegerLanes<Lanes, Registers>::Operand;
  using Input = int8_t;

  SPRAT_INLINE static Operand operand(auto bytes_of_quad, int step) { return bytes_of_quad(step); }
};

}  // namespace sprat::cpu
