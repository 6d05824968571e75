// What the CUDA back ends have in common: the layout, and the handling of inputs.
#pragma once

#include "abi/formats.h"
#include "abi/limits.h"
#include "cuda/common/device.h"
#include "cuda/common/gemm.h"
#include "numeric/experts.h"

namespace sprat::cuda {

struct CommonBackend {
  static constexpr int kDeviceType = SPRAT_GPU;
  static constexpr const char* kLayout = "fragments128";

  static void quantize_activations(const SpratActivations& job, const SpratContext& context);
  static void sparsify_activations(const SpratSparseActivations& job, const SpratContext& context);

  static void check_support(const SpratWeight& weight, int element, int /*device*/) {
    format_number(weight);
    check_gpu_limits(weight, element);
  }

  static int64_t packed_bytes(const SpratWeight& weight) { return Layout(weight).bytes(); }
  static void pack(const SpratWeight& weight, const SpratStored& from, void* to,
                   const SpratContext& context);
  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context);
  static void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                         const SpratContext& context);
  static void dequantize_exactly(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                                 const SpratContext& context);
  static void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
                      const SpratContext& context);

  static void route(const SpratRouteJob& job, const SpratContext& context);
  static void combine(const SpratCombineJob& job, const SpratContext& context);

  // The room for an aligned or quantized copy of x, or 0 if kernels can read x as it is.
  static int64_t input_copy_bytes(const SpratProblem& problem, TokenTiles tiles);
  // Makes that copy if it is needed, and points `gemm` at it. Returns the rest of the workspace.
  static void* prepare_input(const SpratProblem& problem, TokenTiles tiles, void* workspace,
                             const SpratContext& context, Gemm& gemm);
};

}  // namespace sprat::cuda
