// fp16 and bf16 behind one interface.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "abi/sprat.h"
#include "cuda/common/ptx.cuh"
#include "numeric/basics.h"

namespace sprat::cuda {

struct Bf16;

struct Fp16 {
  using Pair = half2;
  using Other = Bf16;
  static constexpr bool kIsBf16 = false;
  static constexpr int kElement = SPRAT_FP16;
  SPRAT_DEVICE static Pair round(float2 values) { return __float22half2_rn(values); }
  SPRAT_DEVICE static float2 widen(Pair pair) { return __half22float2(pair); }
  SPRAT_DEVICE static Pair both_low(Pair pair) { return __low2half2(pair); }
  SPRAT_DEVICE static Pair both_high(Pair pair) { return __high2half2(pair); }
};

struct Bf16 {
  using Pair = nv_bfloat162;
  using Other = Fp16;
  static constexpr bool kIsBf16 = true;
  static constexpr int kElement = SPRAT_BF16;
  SPRAT_INLINE static constexpr uint32_t power_of_two(int power) { return (127 + power) << 7; }
  SPRAT_DEVICE static Pair round(float2 values) { return __float22bfloat162_rn(values); }
  SPRAT_DEVICE static float2 widen(Pair pair) { return __bfloat1622float2(pair); }
  SPRAT_DEVICE static Pair both_low(Pair pair) { return __low2bfloat162(pair); }
  SPRAT_DEVICE static Pair both_high(Pair pair) { return __high2bfloat162(pair); }
};

template <class Half>
SPRAT_DEVICE typename Half::Pair as_pair(uint32_t bits) {
  return reinterpret_cast<const typename Half::Pair&>(bits);
}

template <class Pair>
SPRAT_DEVICE uint32_t pair_bits(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

}  // namespace sprat::cuda
