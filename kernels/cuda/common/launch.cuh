// Host helpers for the CUDA runtime.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "abi/table.h"
#include "cuda/common/device.h"
#include "numeric/basics.h"

namespace sprat::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Through the runtime, so that the library loads where there is no driver. Null if it lacks one.
inline void* driver_function(const char* name, int version) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, at_least(version, 12000), cudaEnableDefault);
  return function;
}

#define SPRAT_DRIVER_FUNCTION(name, version) \
  reinterpret_cast<PFN_##name##_v##version>(driver_function(#name, version))

// A value worked out once for each key.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  const Value& get(const Key& key, Make make) {
    const std::lock_guard lock(mutex_);
    const auto found = values_.find(key);
    return (found == values_.end() ? values_.emplace(key, make()).first : found)->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

struct Launch {
  int64_t ctas;
  int threads;
  int shared_bytes = 0;
  // Programmatic dependent launch: start while the last kernel drains. The kernel must pdl_wait().
  bool pdl = false;
  int cluster = 1;

  template <class... Parameters, class... Arguments>
  void operator()(void* stream, void (*kernel)(Parameters...), Arguments&&... arguments) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(stream, attributes);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  cudaLaunchConfig_t configure(void* stream, cudaLaunchAttribute (&attributes)[2]) const {
    require(ctas <= INT32_MAX, "the problem needs more than 2^31 CTAs");
    unsigned count = 0;
    if (pdl) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(cluster), 1, 1};
    }
    return {dim3(ctas), dim3(threads), size_t(shared_bytes), static_cast<cudaStream_t>(stream),
            attributes, count};
  }
};

// Without leave, a CTA gets 48 KB of shared memory.
template <auto Kernel>
void allow_shared_bytes(int bytes) {
  static Memo<uint64_t, bool> allowed;
  allowed.get(current_context_id(), [bytes] {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    return true;
  });
}

}  // namespace sprat::cuda
