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

SPRAT_DEVICE float2 widen(uint32_t pair, int element) {
  return element == SPRAT_BF16 ? Bf16::widen(as_pair<Bf16>(pair))
                               : Fp16::widen(as_pair<Fp16>(pair));
}

SPRAT_DEVICE uint32_t round_pair(float2 values, int element) {
  return element == SPRAT_BF16 ? pair_bits(Bf16::round(values)) : pair_bits(Fp16::round(values));
}

template <class Half>
SPRAT_DEVICE uint32_t from_other_half(uint32_t pair) {
  using Other = typename Half::Other;
  return pair_bits(Half::round(Other::widen(as_pair<Other>(pair))));
}

// Whether mma.sync has FP8. On 9.0 and 10.0 the assembler would emulate it, with spills.
#define SPRAT_HAS_FP8_MMA (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200)

// The first or second pair of four finite FP8 values, exactly, as fp16.
template <int Element>
SPRAT_DEVICE uint32_t widen_fp8(uint32_t bytes, int pair) {
#if __CUDA_ARCH__ >= 890
  if constexpr (Element == SPRAT_E4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(uint16_t(bytes >> 16 * pair)));
    return bytes;
  }
#endif
  const uint32_t high = __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
  if constexpr (Element == SPRAT_E5M2) return high;
  constexpr uint32_t kTwoTo8 = 0x5c005c00;
  const uint32_t small = (high & 0x80008000) | (high >> 1 & 0x3f803f80);
  return pair_bits(__hmul2(as_pair<Fp16>(small), as_pair<Fp16>(kTwoTo8)));
}

}  // namespace sprat::cuda
