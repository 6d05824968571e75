// Operators that take activations: the multiply, and the quantizing that may come before it.
#include <torch/csrc/stable/library.h>

#include "binding/checks.h"
#include "binding/quantizing.h"
#include "binding/registry.h"
#include "binding/text.h"
#include "numeric/sparsity.h"
#include "numeric/stored.h"

namespace sprat {
namespace {

constexpr int64_t kRoomAlignment = 256;

// All but where the result goes. `x` may be replaced by a copy.
SpratActivations activations_of(Tensor& x, int32_t element) {
  const int64_t k = x.sizes().back(), stride = make_rows(x);
  return {x.numel() / k, k,       x.data_ptr(), stride,  float_element(x, "the input"),
          element,       nullptr, nullptr,      nullptr, {}};
}

std::tuple<Tensor, Tensor> quantize_activations(Tensor x, Text name, int64_t element) {
  const SpratBackend& backend = loaded_backend(name);
  check(x.dim() > 0 && x.sizes().back() > 0, "the input's last dimension is empty");
  const DeviceScope scope(x, backend);
  SpratActivations job = activations_of(x, element);
  const Tensor codes = allocate_beside(x, sizes_ending_in(x, job.k), dtype_of(element));
  const Tensor scales = allocate_beside(x, sizes_ending_in(x, 1), dtype_of(SPRAT_FP32));
  job.codes = codes.data_ptr(), job.scales = static_cast<float*>(scales.data_ptr());
  if (job.m > 0) check_backend(backend.quantize_activations(&job, scope.context()));
  return {codes, scales};
}

Tensor sparsify_activations(Tensor x, Text name, int64_t element, bool by_magnitude, bool relu2) {
  const SpratBackend& backend = loaded_backend(name);
  check(x.dim() > 0 && x.sizes().back() > 0 && is_fp8(element),
        "only tokens of some inputs can be pruned, to FP8");
  const DeviceScope scope(x, backend);
  SpratSparseActivations job{activations_of(x, element), by_magnitude, relu2};
  const SpratWeight weight = activations_as_weight(job.activations);
  check_backend(backend.supports(&weight, job.activations.x_element, scope.context()->device));
  Tensor packed = allocate_beside(x, {backend.packed_bytes(&weight)}, aoti_torch_dtype_uint8());
  job.activations.codes = packed.data_ptr();
  if (weight.n > 0) check_backend(backend.sparsify_activations(&job, scope.context()));
  return packed;
}

// Quantized tokens are their codes and then their scales, each as aligned as a workspace.
int64_t code_bytes(const SpratProblem& problem) {
  return round_up(problem.m * problem.weight.k, kRoomAlignment);
}
int64_t quantized_bytes(const SpratProblem& problem) {
  return code_bytes(problem) + round_up(problem.m * sizeof(float), kRoomAlignment);
}

// One allocation holds the quantized input and the workspace, since each costs microseconds.
// Torch's allocator is ordered by stream and known to CUDA graphs, so no two calls share it.
void run(Tensor& x, const SpratBackend& backend, const DeviceScope& scope, SpratProblem& problem) {
  const bool quantizes = token_element(problem.weight) && !problem.epilogue.token_scales;
  problem.x_stride = quantizes ? problem.weight.k : make_rows(x);
  problem.x = quantizes ? nullptr : x.data_ptr();
  int64_t workspace_bytes = 0;
  check_backend(backend.workspace_bytes(&problem, scope.context(), &workspace_bytes));
  const int64_t input_bytes = quantizes ? quantized_bytes(problem) : 0;
  MaybeTensor room;
  if (const int64_t bytes = input_bytes + workspace_bytes) {
    room = allocate_beside(x, {bytes}, aoti_torch_dtype_uint8());
  }
  auto* const start = static_cast<uint8_t*>(room ? room->data_ptr() : nullptr);
  if (quantizes) {
    const int64_t stride = make_rows(x);
    auto* const scales = reinterpret_cast<float*>(start + code_bytes(problem));
    quantize_for(problem, problem.m, x.data_ptr(), stride, start, scales, backend, scope.context());
    problem.x = start, problem.epilogue.token_scales = scales;
  }
  check_backend(backend.gemm(&problem, start + input_bytes, scope.context()));
}

// With `token_scales`, x is already quantized, and y is of the element `output`. abi/sprat.h says
// what the arguments after that mean.
Tensor linear(Tensor x, Tensor packed, MaybeTensor bias, Text name, Fields fields,
              int64_t activation, MaybeTensor token_scales, int64_t output, MaybeTensor fixed_scale,
              int64_t plan, std::vector<double> gate, bool transposed, MaybeTensor signs) {
  const SpratBackend& backend = loaded_backend(name);
  SpratProblem problem{};
  const SpratWeight& weight = problem.weight = weight_from(fields);
  check(x.dim() > 0 && x.sizes().back() == weight.k, "the input's last dimension must be ",
        weight.k, ", not ", x.dim() > 0 ? x.sizes().back() : 0);
  const DeviceScope scope(packed, backend);
  problem.packed = checked_packed(packed, backend, weight, x);
  problem.m = x.numel() / weight.k, problem.plan = plan;
  problem.element = token_scales ? output : int64_t{float_element(x, "the input")};
  check_backend(backend.supports(&weight, problem.element, scope.context()->device));
  SpratEpilogue& epilogue = problem.epilogue;
  epilogue.activation = activation, epilogue.transposed = transposed;
  epilogue.gate = gate_from(gate);
  check(gate.empty() || (weight.n % 2 == 0 && !transposed), "a gate needs pairs of channels");
  check(!transposed || (weight.quant.sparse && is_fp8(weight.quant.element) &&
                        (!bias || holds(*bias, SPRAT_FP32))),
        "only a sparse FP8 product, with a float32 bias, can be transposed");
  if (bias) {
    if (!bias->is_contiguous()) bias = torch::stable::contiguous(*bias);
    epilogue.bias = checked_bytes(*bias, (transposed ? problem.m : weight.n) * bias->element_size(),
                                  x, "the bias");
    epilogue.bias_element = float_element(*bias, "the bias");
  }
  if (token_scales) {
    check(holds(x, token_element(weight)) && holds(*token_scales, SPRAT_FP32),
          "the activations are not of this format's types");
    if (!token_scales->is_contiguous()) token_scales = torch::stable::contiguous(*token_scales);
    epilogue.token_scales =
        static_cast<float*>(checked_bytes(*token_scales, 4 * problem.m, x, "the scales"));
  }
  if (fixed_scale) {
    check(holds(*fixed_scale, SPRAT_FP32), "the input scale must be float32");
    problem.fixed_scale = static_cast<float*>(checked_bytes(*fixed_scale, 4, x, "the input scale"));
  }
  check(!signs || !token_scales, "inputs that are quantized already cannot be rotated");
  problem.rotation = rotation_from(signs, x, weight);

  const Fields sizes =
      transposed ? Fields{weight.n, problem.m} : sizes_ending_in(x, weight.n >> !gate.empty());
  Tensor y = allocate_beside(x, sizes, dtype_of(problem.element));
  if (problem.m == 0) return y;
  problem.y = y.data_ptr();
  run(x, backend, scope, problem);
  return y;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations));
  library.impl("sparsify_activations", TORCH_BOX(&sparsify_activations));
  library.impl("linear", TORCH_BOX(&linear));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def("quantize_activations(Tensor x, str backend, int element) -> (Tensor, Tensor)");
  library.def(
      "sparsify_activations(Tensor x, str backend, int element, bool by_magnitude, bool relu2) -> "
      "Tensor");
  library.def(
      "linear(Tensor x, Tensor packed, Tensor? bias, str backend, int[] spec, int activation, "
      "Tensor? token_scales=None, int output=0, Tensor? fixed_scale=None, int plan=0, "
      "float[] gate=[], bool transposed=False, Tensor? signs=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { implement(library); }

}  // namespace sprat
