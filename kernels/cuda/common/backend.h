// What the CUDA back ends have in common: the layout, its limits, and the handling of inputs.
#pragma once

#include "cuda/common/gemm.h"

namespace sprat::cuda {

struct CommonBackend {
  static constexpr int kDeviceType = SPRAT_GPU;
  static constexpr const char* kLayout = "fragments128";

  // Kernels count tokens, channels and inputs in 32 bits, and round them up to tiles.
  static constexpr int64_t kLargestDimension = int64_t{1} << 30;

  static void round_tokens(const SpratRounding& job, const SpratContext& context);
  static void prune_tokens(const SpratPruning& job, const SpratContext& context);
  static void check_support(const SpratWeight& weight, int element);

  static int64_t packed_bytes(const SpratWeight& weight) { return Layout(weight).bytes(); }
  static void pack(const SpratWeight& weight, const SpratStored& from, void* to,
                   const SpratContext& context);
  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context);

  // The room for an aligned copy of x, or 0 if kernels can read x where it is.
  static int64_t aligned_input_bytes(const SpratProblem& problem);
  // Makes the device current, and makes that copy if it is needed.
  static Gemm prepare(const SpratProblem& problem, void* room, const SpratContext& context);
};

// The architecture that this library's code for the device was written for: 80 for compute_80 PTX,
// even on a newer GPU. Throws if the library holds nothing that the device can run.
int code_architecture(int device);

}  // namespace sprat::cuda
