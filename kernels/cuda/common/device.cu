#include "cuda/common/device.h"

#include "cuda/common/launch.cuh"

namespace sprat::cuda {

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

}  // namespace sprat::cuda
