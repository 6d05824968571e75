// Integer helpers for host and device code alike.
#pragma once

#include <cstdint>

// Always inlined: the CPU back end compiles these for several instruction sets, and an out-of-line
// AVX-512 copy must never be the one that the linker keeps.
#ifdef __CUDACC__
#define SPRAT_INLINE __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define SPRAT_INLINE inline __attribute__((host, device, always_inline))
#else
#define SPRAT_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define SPRAT_UNROLL_ON_GPU _Pragma("unroll")
#else
#define SPRAT_UNROLL_ON_GPU
#endif

namespace sprat {

template <class A, class B>
SPRAT_INLINE constexpr A ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
SPRAT_INLINE constexpr A round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class A, class B>
SPRAT_INLINE constexpr A at_most(A value, B limit) {
  return value < limit ? value : static_cast<A>(limit);
}

template <class A, class B>
SPRAT_INLINE constexpr A at_least(A value, B limit) {
  return value > limit ? value : static_cast<A>(limit);
}

template <class To, class From>
SPRAT_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace sprat
