// `sm100a` and `sm120a`: MX and NVFP4 weights and inputs on Blackwell's block-scaled tensor cores.
// They differ only in the multiply of product.h.
#include <algorithm>

#include "abi/formats.h"
#include "abi/limits.h"
#include "cuda/blackwell/operands.cuh"
#include "cuda/blackwell/product.h"
#include "cuda/common/launch.cuh"

namespace sprat::cuda::blackwell {
namespace {

static_assert(std::ranges::all_of(kFormats, [](const Format& format) {
  const int element = format.quant.element;
  return (scaling_of(format) == Scaling::kMx ||
          (scaling_of(format) == Scaling::kNvfp4 && element == SPRAT_E2M1)) &&
         format.activation.element == element && (element == SPRAT_E2M1 || element == SPRAT_E4M3) &&
         !format.quant.sparse;
}));

Launch one_thread_each(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

// Byte offsets. It starts with x, quantized. y comes here first if its rows need padding.
struct Workspace {
  static constexpr int kAlignment = 256;
  BlockMatrix x, weight;
  int64_t bias, y, bytes;

  explicit Workspace(const SpratProblem& problem)
      : x(problem.m, problem.weight.k, problem.weight.activation),
        weight(problem.weight),
        bias(round_up(x.bytes(), kAlignment)),
        y(round_up(bias + sizeof(float) * weight.rows, kAlignment)),
        bytes(y + (weight.rows == problem.weight.n ? 0 : 2 * problem.m * weight.rows)) {}

  bool holds_y() const { return bytes > y; }
};

template <bool Aligned>
void launch_quantizer(const SpratActivations& job, const BlockMatrix& x, void* stream) {
  if (x.has_row_scales) Launch{job.m, kThreads}(stream, scale_tokens<Aligned>, job);
  with_operand_type(x, [&]<int Element, int Block> {
    one_thread_each(job.m * x.inputs / kPieceInputs)(
        stream, quantize_input<Element, Block, Aligned>, job, x);
  });
}

template <bool Pack>
void launch_convert(const SpratWeight& weight, const SpratStored& stored, void* packed,
                    const SpratContext& context) {
  enter_device(context.device);
  const BlockMatrix matrix(weight);
  one_thread_each(round_up(weight.n, BlockMatrix::kTileRows) * matrix.blocks)(
      context.stream, convert_weight<Pack>, weight, stored, static_cast<uint8_t*>(packed));
}

struct Backend {
  static constexpr int kDeviceType = SPRAT_GPU;
  static constexpr const char* kLayout = "rows, tiled scales";
  static constexpr const char* kOnlyBlocks =
      "it quantizes activations only in blocks, within a call";
  static constexpr const char* kOnlyDense = "it has no kernel for experts";

  static constexpr auto probe = probe_product;

  static void quantize_activations(const SpratActivations&, const SpratContext&) {
    require(false, kOnlyBlocks);
  }
  static void sparsify_activations(const SpratSparseActivations&, const SpratContext&) {
    require(false, kOnlyBlocks);
  }

  static void check_support(const SpratWeight& weight, int element, int) {
    format_number(weight);
    check_gpu_limits(weight, element);
    require(weight.experts == 1, kOnlyDense);
  }

  static int tile_rows(const SpratProblem&) { return 0; }
  static void route(const SpratRouteJob&, const SpratContext&) { require(false, kOnlyDense); }
  static void combine(const SpratCombineJob&, const SpratContext&) { require(false, kOnlyDense); }

  static int64_t packed_bytes(const SpratWeight& weight) { return BlockMatrix(weight).bytes(); }
  static constexpr auto pack = launch_convert<true>;

  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context) {
    launch_convert<false>(weight, to, const_cast<void*>(from), context);
  }

  static void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                         const SpratContext& context) {
    enter_device(context.device);
    one_thread_each(slab.channels * ceil_div(slab.inputs, kRowInputs))(
        context.stream, dequantize_slab, weight, static_cast<const uint8_t*>(from), slab);
  }

  static void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
                      const SpratContext& context) {
    enter_device(context.device);
    one_thread_each(job.count * ceil_div(weight.k, kRowInputs))(
        context.stream, look_up_ids, weight, static_cast<const uint8_t*>(from), job);
  }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext&) {
    require(problem.plan <= 0, kNoSuchPlan);
    require(!problem.epilogue.gate.is_on, "it has no kernel that applies a gate");
    check_gpu_tokens(problem.m);
    return Workspace(problem).bytes;
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    enter_device(context.device);
    const Workspace parts(problem);
    auto* room = static_cast<uint8_t*>(workspace);
    const SpratActivations job = activations_of(problem, room, room + parts.x.row_scales_offset());
    (has_aligned_pieces(job) ? launch_quantizer<true> : launch_quantizer<false>)(job, parts.x,
                                                                                 context.stream);
    const int channels = parts.weight.rows;
    float* bias = problem.epilogue.bias ? reinterpret_cast<float*>(room + parts.bias) : nullptr;
    if (bias) one_thread_each(channels)(context.stream, widen_bias, problem, bias, channels);

    void* y = parts.holds_y() ? room + parts.y : problem.y;
    multiply(
        {parts.x, parts.weight, room, static_cast<const uint8_t*>(problem.packed), bias,
         problem.epilogue.activation, y, problem.element, problem.plan == SPRAT_BATCH_INVARIANT},
        context);
    if (!parts.holds_y()) return;
    const int64_t row_bytes = 2 * problem.weight.n;
    check(cudaMemcpy2DAsync(problem.y, row_bytes, y, int64_t{2} * channels, row_bytes, problem.m,
                            cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(context.stream)));
  }
};

}  // namespace
}  // namespace sprat::cuda::blackwell

SPRAT_EXPORT_BACKEND(sprat::cuda::blackwell::Backend)
