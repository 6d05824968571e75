#include "cuda/common/device.h"
#include "cuda/sm100a/cutlass_gemm.cuh"

// CUTLASS calls this one function of the driver directly. Linking that would stop the library from
// loading where there is none.
extern "C" CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

namespace sprat::cuda::sm100a {

std::string probe_product(int device) {
  require_capability(device, 100);
  return "block-scaled tcgen05, code for " + capability_name(code_architecture(device)) + "a";
}

void multiply(const Product& product, const SpratContext& context) {
  with_types(product, [&]<int Element, int Output> {
    CutlassGemm<Element, Output>::multiply(product, context);
  });
}

}  // namespace sprat::cuda::sm100a
