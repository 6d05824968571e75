// The `sm100a` back end: MX weights and inputs on Blackwell's block-scaled tensor cores.
#include <algorithm>

#include "abi/formats.h"
#include "abi/limits.h"
#include "cuda/common/launch.cuh"
#include "cuda/sm100a/operands.cuh"
#include "cuda/sm100a/product.h"

namespace sprat::cuda::sm100a {
namespace {

static_assert(std::ranges::all_of(kFormats, [](const Format& format) {
  const int element = format.quant.element;
  return scaling_of(format) == Scaling::kMx && format.activation.element == element &&
         (element == SPRAT_E2M1 || element == SPRAT_E4M3) && !format.quant.sparse;
}));

Launch one_thread_each(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

// Byte offsets. It starts with x, quantized. y comes here first if its rows need padding.
struct Workspace {
  static constexpr int kAlignment = 256;
  MxMatrix x, weight;
  int64_t bias, y, bytes;

  explicit Workspace(const SpratProblem& problem)
      : x(problem.m, problem.weight.k, problem.weight.quant.element),
        weight(problem.weight),
        bias(round_up(x.bytes(), kAlignment)),
        y(round_up(bias + sizeof(float) * weight.rows, kAlignment)),
        bytes(y + (weight.rows == problem.weight.n ? 0 : 2 * problem.m * weight.rows)) {}

  bool holds_y() const { return bytes > y; }
};

template <int Element>
auto quantize_kernel(const SpratProblem& problem) {
  const bool aligned = has_aligned_pieces(problem.x, problem.x_stride, problem.weight.k);
  return aligned ? quantize_input<Element, true> : quantize_input<Element, false>;
}

template <bool Pack>
void launch_convert(const SpratWeight& weight, const SpratStored& stored, void* packed,
                    const SpratContext& context) {
  enter_device(context.device);
  const MxMatrix matrix(weight);
  one_thread_each(round_up(weight.n, MxMatrix::kTileRows) * matrix.blocks)(
      context.stream, convert_weight<Pack>, weight, stored, static_cast<uint8_t*>(packed));
}

struct Backend {
  static constexpr int kDeviceType = SPRAT_GPU;
  static constexpr const char* kLayout = "rows, tiled scales";
  static constexpr const char* kOnlyMx = "it quantizes activations only to MX, within a call";
  static constexpr const char* kOnlyDense = "it has no kernel for experts";

  static constexpr auto probe = probe_product;

  static void quantize_activations(const SpratActivations&, const SpratContext&) {
    require(false, kOnlyMx);
  }
  static void sparsify_activations(const SpratSparseActivations&, const SpratContext&) {
    require(false, kOnlyMx);
  }

  static void check_support(const SpratWeight& weight, int element, int) {
    format_number(weight);
    check_gpu_limits(weight, element);
    require(weight.experts == 1, kOnlyDense);
  }

  static int tile_rows(const SpratProblem&) { return 0; }
  static void route(const SpratRouteJob&, const SpratContext&) { require(false, kOnlyDense); }
  static void combine(const SpratCombineJob&, const SpratContext&) { require(false, kOnlyDense); }

  static int64_t packed_bytes(const SpratWeight& weight) { return MxMatrix(weight).bytes(); }
  static constexpr auto pack = launch_convert<true>;

  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context) {
    launch_convert<false>(weight, to, const_cast<void*>(from), context);
  }

  static void dequantize(const SpratWeight& weight, const void* from, void* to, int element,
                         const SpratContext& context) {
    enter_device(context.device);
    one_thread_each(weight.n * ceil_div(weight.k, kRowInputs))(
        context.stream, dequantize_weight, weight, static_cast<const uint8_t*>(from),
        FloatMatrix{to, element});
  }

  static void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
                      const SpratContext& context) {
    enter_device(context.device);
    one_thread_each(job.count * ceil_div(weight.k, kRowInputs))(
        context.stream, look_up_ids, weight, static_cast<const uint8_t*>(from), job);
  }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext&) {
    require(problem.plan == 0, kNoSuchPlan);
    check_gpu_tokens(problem.m);
    return Workspace(problem).bytes;
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    enter_device(context.device);
    const Workspace parts(problem);
    auto* room = static_cast<uint8_t*>(workspace);
    const auto round = parts.x.element == SPRAT_E2M1 ? quantize_kernel<SPRAT_E2M1>(problem)
                                                     : quantize_kernel<SPRAT_E4M3>(problem);
    one_thread_each(problem.m * parts.x.blocks * kMxBlock / kPieceInputs)(context.stream, round,
                                                                          problem, room);
    const int channels = parts.weight.rows;
    float* bias = problem.epilogue.bias ? reinterpret_cast<float*>(room + parts.bias) : nullptr;
    if (bias) one_thread_each(channels)(context.stream, widen_bias, problem, bias, channels);

    void* y = parts.holds_y() ? room + parts.y : problem.y;
    multiply({parts.x, parts.weight, room, static_cast<const uint8_t*>(problem.packed), bias,
              problem.epilogue.activation, y, problem.element},
             context);
    if (!parts.holds_y()) return;
    const int64_t row_bytes = 2 * problem.weight.n;
    check(cudaMemcpy2DAsync(problem.y, row_bytes, y, int64_t{2} * channels, row_bytes, problem.m,
                            cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(context.stream)));
  }
};

}  // namespace
}  // namespace sprat::cuda::sm100a

SPRAT_EXPORT_BACKEND(sprat::cuda::sm100a::Backend)
