#include "cuda/common/device.h"

#include "cuda/common/launch.cuh"

namespace sprat::cuda {
namespace {

// Never launched. It is built for the same architectures as the rest of its library.
__global__ void sample_kernel() {}

struct Driver {
  PFN_cuCtxGetCurrent_v4000 get_current = SPRAT_DRIVER_FUNCTION(cuCtxGetCurrent, 4000);
  PFN_cuCtxSetCurrent_v4000 set_current = SPRAT_DRIVER_FUNCTION(cuCtxSetCurrent, 4000);
  PFN_cuCtxGetId_v12000 get_id = SPRAT_DRIVER_FUNCTION(cuCtxGetId, 12000);
  // Null under a driver that has no green contexts.
  PFN_cuStreamGetGreenCtx_v12040 green_context = SPRAT_DRIVER_FUNCTION(cuStreamGetGreenCtx, 12040);
  PFN_cuGreenCtxGetDevResource_v12040 resource =
      SPRAT_DRIVER_FUNCTION(cuGreenCtxGetDevResource, 12040);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

CUcontext current_context() {
  CUcontext context;
  require(driver().get_current(&context) == CUDA_SUCCESS, "the driver has no current context");
  return context;
}

}  // namespace

const Device& device_facts(int device) {
  static Memo<int, Device> facts;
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

void enter_device(int device) {
  int current;
  check(cudaGetDevice(&current));
  if (current != device || !current_context()) check(cudaSetDevice(device));
}

uint64_t current_context_id() {
  unsigned long long id;
  require(driver().get_id(nullptr, &id) == CUDA_SUCCESS, "the driver has no current context");
  return id;
}

Partition partition_of(const SpratContext& context) {
  enter_device(context.device);
  Partition partition{device_facts(context.device), current_context_id(), nullptr};
  CUgreenCtx green = nullptr;
  if (driver().green_context) driver().green_context(static_cast<CUstream>(context.stream), &green);
  if (green) {
    CUdevResource resource{};
    require(driver().resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS,
            "the driver does not tell the green context's multiprocessors");
    partition.device.multiprocessors = resource.sm.smCount, partition.green_context = green;
  }
  return partition;
}

int code_architecture(int device) {
  static Memo<int, int> architectures;
  return architectures.get(device, [device] {
    device_facts(device);  // Starts the driver, or fails with the runtime's words.
    const CUcontext previous = current_context();
    enter_device(device);
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, sample_kernel);
    driver().set_current(previous);
    check(status);
    return attributes.ptxVersion;
  });
}

void require_family(int device, int major) {
  const int found = device_facts(device).capability;
  if (found / 10 == major) return;
  throw std::runtime_error("it is for compute capability " + std::to_string(major) + ".x, not " +
                           capability_name(found));
}

}  // namespace sprat::cuda
