// Instruction-set traits that multiply in fp32, written in the compiler's generic vectors.
#pragma once

#include "numeric/floats.h"

namespace sprat::cpu {

template <class Scalar, int Lanes>
struct VectorOf {
  typedef Scalar type __attribute__((vector_size(Lanes * sizeof(Scalar))));
};

template <class Vector>
SPRAT_INLINE Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

// Left to itself, GCC regroups an unrolled tile by accumulator and runs out of registers.
template <class Vector>
SPRAT_INLINE void keep_in_order([[maybe_unused]] Vector& vector) {
#ifdef __x86_64__
  asm volatile("" : "+v"(vector));
#endif
}

template <int Lanes, int Registers>
struct FloatLanes {
  static constexpr int kLanes = Lanes;
  static constexpr int kRegisters = Registers;
  static constexpr int kOperandDepth = 1;  // Inputs that one multiply consumes.
  static constexpr int kMatrixTokens = 0;  // Rows of a matrix unit, if there is one.

  struct ThreadScope {};

  using Sums = typename VectorOf<float, Lanes>::type;
  using Words = typename VectorOf<uint32_t, Lanes>::type;
  using Ints = typename VectorOf<int32_t, Lanes>::type;
  using Operand = Sums;
  using Zeros = Ints;
  using Input = float;

  SPRAT_INLINE static Input stage(const void* x, int element, int64_t index) {
    return load_float(x, element, index);
  }

  SPRAT_INLINE static Zeros prepare_zeros(Ints zeros) { return zeros; }

  // code - zero, for input `step` of the word.
  SPRAT_INLINE static Operand decode(Words words, Zeros zeros, int step) {
    const int bit = 4 * (step / 2) + 16 * (step % 2);
    return __builtin_convertvector(Ints(words >> bit & 15) - zeros, Sums);
  }

  SPRAT_INLINE static Sums multiply_add(Sums sums, Operand weights, const Input* x) {
    return sums + weights * *x;
  }
};

}  // namespace sprat::cpu
