// Host helpers for the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <optional>

#include "abi/table.h"
#include "cuda/common/device.h"

namespace sprat::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// A value worked out once for each device.
template <class Value>
class PerDevice {
 public:
  template <class Make>
  const Value& get(int device, Make make) {
    require(device >= 0 && device < kMaxDevices, "there is no such CUDA device");
    const std::lock_guard lock(mutex_);
    if (!values_[device]) values_[device] = make();
    return *values_[device];
  }

 private:
  std::mutex mutex_;
  std::optional<Value> values_[kMaxDevices];
};

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // Start while the stream's last kernel drains. Only for kernels that wait_for_earlier_kernels().
  bool early = false;
  int cluster = 1;

  template <class... Parameters, class... Arguments>
  void operator()(void* stream, void (*kernel)(Parameters...), Arguments&&... arguments) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(stream, attributes);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  cudaLaunchConfig_t configure(void* stream, cudaLaunchAttribute (&attributes)[2]) const {
    require(blocks <= INT32_MAX, "the problem needs more than 2^31 thread blocks");
    unsigned count = 0;
    if (early) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(cluster), 1, 1};
    }
    return {dim3(blocks), dim3(threads), size_t(shared_bytes), static_cast<cudaStream_t>(stream),
            attributes,   count};
  }
};

// Without leave, a block gets 48 KB of shared memory.
template <auto Kernel>
void allow_shared_bytes(int device, int bytes) {
  static PerDevice<bool> allowed;
  allowed.get(device, [bytes] {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    return true;
  });
}

}  // namespace sprat::cuda
