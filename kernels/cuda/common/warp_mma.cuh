// The tensor-core multiply of one warp, and the load of its B operand.
#pragma once

#include "cuda/common/halves.cuh"

namespace sprat::cuda {

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
SPRAT_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += a[16 x 16] b[16 x 8]
template <class Half>
SPRAT_DEVICE void warp_multiply_add(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
#define SPRAT_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#if __CUDA_ARCH__ >= 800
#define SPRAT_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SPRAT_SUMS                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Half::kIsBf16) {
    SPRAT_MMA("bf16");
  } else {
    SPRAT_MMA("f16");
  }
#undef SPRAT_MMA
#else
  static_assert(!Half::kIsBf16);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : SPRAT_SUMS
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
#undef SPRAT_SUMS
}

}  // namespace sprat::cuda
