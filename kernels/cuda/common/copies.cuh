// The asynchronous copies of 8.0. On 7.5 they are plain copies.
#pragma once

#include "cuda/common/ptx.cuh"

namespace sprat::cuda {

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

// The same for four bytes. It needs 8.0.
SPRAT_DEVICE void copy_word_async(void* to, const void* from, bool read = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(read ? 4 : 0)
               : "memory");
}

SPRAT_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Committed or not. It needs 8.0.
SPRAT_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int StillPending>
SPRAT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(StillPending) : "memory");
#endif
}

}  // namespace sprat::cuda
