// Copies and tensor-core instructions of 8.0, with their stand-ins on 7.5.
#pragma once

#include "cuda/common/halves.cuh"

namespace sprat::cuda::mma {

// Copies 16 bytes to shared memory, or writes zeros without reading.
SPRAT_DEVICE void copy_async(void* to, const void* from, bool read = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(read ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = read ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

SPRAT_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int StillPending>
SPRAT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(StillPending) : "memory");
#endif
}

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
SPRAT_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += a[16 x 16] b[16 x 8]
template <class Half>
SPRAT_DEVICE void multiply_add(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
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

}  // namespace sprat::cuda::mma
