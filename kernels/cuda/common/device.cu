#include "cuda/common/device.h"

#include "cuda/common/launch.cuh"

namespace sprat::cuda {
namespace {

// Never launched. It is built for the same architectures as the rest of its library.
__global__ void sample_kernel() {}

}  // namespace

const Device& device_facts(int device) {
  static PerDevice<Device> facts;
  return facts.get(device, [device] {
    const auto attribute = [device](cudaDeviceAttr which) {
      int value;
      check(cudaDeviceGetAttribute(&value, which, device));
      return value;
    };
    return Device{10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                      attribute(cudaDevAttrComputeCapabilityMinor),
                  attribute(cudaDevAttrMultiProcessorCount),
                  attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
  });
}

int code_architecture(int device) {
  static PerDevice<int> architectures;
  return architectures.get(device, [device] {
    int previous;
    cudaFuncAttributes attributes;
    check(cudaGetDevice(&previous));
    check(cudaSetDevice(device));
    const cudaError_t status = cudaFuncGetAttributes(&attributes, sample_kernel);
    if (previous != device) check(cudaSetDevice(previous));
    check(status);
    return attributes.ptxVersion;
  });
}

void require_capability(int device, int capability) {
  const int found = device_facts(device).capability;
  if (found == capability) return;
  throw std::runtime_error("it is for compute capability " + capability_name(capability) +
                           ", not " + capability_name(found));
}

}  // namespace sprat::cuda
