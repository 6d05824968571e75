// PTX that every CUDA back end uses.
#pragma once

#include <cstdint>

#define SPRAT_DEVICE __device__ __forceinline__

namespace sprat::cuda {

SPRAT_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// For an index known at compile time.
SPRAT_DEVICE uint32_t word_of(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// (word & Mask) | Bits in one instruction; the compiler would use two.
template <uint32_t Mask, uint32_t Bits>
SPRAT_DEVICE uint32_t mask_and_set(uint32_t word) {
  if constexpr (Bits == 0) return word & Mask;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "n"(Mask), "n"(Bits));
  return result;
}

// (ones & mask) | (zeros & ~mask), likewise.
SPRAT_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(ones), "r"(zeros));
  return result;
}

// Unlike __byte_perm, it does not mask the selector, whose nibbles can ask for a byte's sign.
SPRAT_DEVICE uint32_t permute_bytes(uint32_t first, uint32_t second, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(selector));
  return result;
}

SPRAT_DEVICE uint32_t largest_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int reach = 1; reach < warpSize; reach *= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, reach));
  }
  return value;
#endif
}

// Under programmatic dependent launch (PDL), a kernel calls this before it touches global memory.
SPRAT_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

SPRAT_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SPRAT_DEVICE void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from) : "memory");
}

}  // namespace sprat::cuda
