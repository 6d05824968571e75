#include "cuda/common/device.h"
#include "cuda/sm100a/cutlass_gemm.cuh"

// CUTLASS calls this one function of the driver directly. Linking that would stop the library from
// loading where there is none. It asks only to work round a TMA fault with small allocations, up to
// 13.1. Drivers 13.2 and 13.3 are reported to have the fault too, so they answer as 13.1.
extern "C" CUresult cuDriverGetVersion(int* version) {
  if (cudaDriverGetVersion(version) != cudaSuccess) return CUDA_ERROR_NOT_INITIALIZED;
  if (*version > 13010 && *version < 13040) *version = 13010;
  return CUDA_SUCCESS;
}

namespace sprat::cuda::blackwell {

std::string probe_product(int device) {
  require_family(device, 10);
  return "block-scaled tcgen05, code for " + capability_name(code_architecture(device));
}

void multiply(const Product& product, const SpratContext& context) {
  with_types(product, [&]<int Element, int Block, int Output> {
    CutlassGemm<Element, Block, Output>::multiply(product, context);
  });
}

}  // namespace sprat::cuda::blackwell
