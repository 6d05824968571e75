// Traits for integer inputs on VNNI's dot product.
#pragma once

#include <immintrin.h>

#include "cpu/lanes.h"

namespace sprat::cpu {

template <int Lanes, int Registers>
struct ByteQuads : QuadLanes<Lanes, Registers> {
  using Accumulators = typename QuadLanes<Lanes, Registers>::Accumulators;
  using Input = typename QuadLanes<Lanes, Registers>::Input;

  SPRAT_INLINE static Accumulators multiply_add(Accumulators accumulators, Accumulators weights,
                                                const Input* x) {
    const Accumulators inputs = Accumulators{} + load_vector<uint32_t>(x);
    if constexpr (Lanes == 16) {
      return Accumulators(
          _mm512_dpbusd_epi32(__m512i(accumulators), __m512i(weights), __m512i(inputs)));
    } else {
      return Accumulators(
          _mm256_dpbusd_avx_epi32(__m256i(accumulators), __m256i(weights), __m256i(inputs)));
    }
  }
};

}  // namespace sprat::cpu
