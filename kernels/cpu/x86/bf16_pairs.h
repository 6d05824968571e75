// Traits for bf16 inputs on AVX-512's dot product.
#pragma once

#include <immintrin.h>

#include "cpu/lanes.h"

namespace sprat::cpu {

struct Bf16Pairs : PairLanes<16, 32> {
  SPRAT_INLINE static Operand int4_operand(Words words, Words zeros, int step) {
    constexpr VectorOf<uint16_t, 32>::type kIntegers = {
        0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130, 0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0,
        0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80, 0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0,
        0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120, 0x4130, 0x4140, 0x4150, 0x4160, 0x4170};
    const Words indices = (words >> 4 * (step % 2) & 0x0f0f0f0f) + zeros;
    return Operand(
        _mm512_permutexvar_epi16(__m512i(indices >> 8 * (step / 2)), __m512i(kIntegers)));
  }

  SPRAT_INLINE static Operand e2m1_operand(Words words, int step) {
    constexpr VectorOf<uint16_t, 32>::type kValues = {
        0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0,
        0, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0};
    const Words indices = words >> 4 * step & 0x000f000f;
    return Operand(_mm512_permutexvar_epi16(__m512i(indices), __m512i(kValues)));
  }

  SPRAT_INLINE static Accumulators multiply_add(Accumulators accumulators, Operand weights,
                                                const Input* x) {
    return _mm512_dpbf16_ps(accumulators, __m512bh(weights),
                            __m512bh(_mm512_set1_epi32(load_vector<int32_t>(x))));
  }
};

}  // namespace sprat::cpu
