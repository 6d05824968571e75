// All that this back end uses of HIP. Declaring it here means that a build needs only clang, and
// that the library binds to whichever HIP runtime torch has loaded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/table.h"

#define SPRAT_KERNEL __attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads)))
#define SPRAT_DEVICE inline __attribute__((device, always_inline))
#define SPRAT_SHARED __attribute__((shared))

// clang looks for these names.
struct dim3 {
  uint32_t x, y = 1, z = 1;
};
extern "C" {
#pragma GCC visibility push(default)
int hipLaunchKernel(const void* kernel, dim3 ctas, dim3 threads, void** arguments,
                    size_t shared_bytes, void* stream);
int hipDeviceGetAttribute(int* value, int attribute, int device);
int hipGetLastError();
const char* hipGetErrorString(int error);
#pragma GCC visibility pop
}

namespace sprat::rocm {

constexpr int kDeviceType = SPRAT_GPU;
constexpr int kThreads = 256;  // Of every CTA.

SPRAT_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
SPRAT_DEVICE int cta_index() { return __builtin_amdgcn_workgroup_id_x(); }

SPRAT_DEVICE void sync_cta() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

SPRAT_DEVICE void raise_atomically(uint32_t& shared, uint32_t value) {
  __hip_atomic_fetch_max(&shared, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

SPRAT_DEVICE int add_atomically(int& shared, int more) {
  return __hip_atomic_fetch_add(&shared, more, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

inline void check(int status) {
  if (status == 0) return;
  hipGetLastError();  // From ROCm 7.0 an error stays until it is read, and torch would raise it.
  throw std::runtime_error(hipGetErrorString(status));
}

inline int compute_units(int device) {
  constexpr int kMultiprocessorCount = 63;
  int count;
  check(hipDeviceGetAttribute(&count, kMultiprocessorCount, device));
  return count;
}

// The binding has made the device current, in the runtime that it shares with us.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t ctas, const SpratContext& context,
            std::type_identity_t<Parameters>... arguments) {
  require(ctas * kThreads <= UINT32_MAX, "the problem needs more than 2^32 threads");
  void* pointers[] = {&arguments...};
  check(hipLaunchKernel(reinterpret_cast<const void*>(kernel), {uint32_t(ctas)}, {kThreads},
                        pointers, 0, context.stream));
}

}  // namespace sprat::rocm
