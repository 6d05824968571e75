// The operator of an experts layer: route, two grouped GEMMs, and combine.
#include <torch/csrc/stable/library.h>

#include <utility>

#include "abi/limits.h"
#include "binding/checks.h"
#include "binding/quantizing.h"
#include "binding/registry.h"
#include "binding/text.h"
#include "numeric/stored.h"

namespace sprat {
namespace {

class ExpertsCall {
 public:
  ExpertsCall(const SpratBackend& backend, const DeviceScope& scope, SpratProblem up,
              SpratProblem down)
      : backend_(backend), context_(scope.context()), up_(up), down_(down) {}

  // The jobs lack all that is in the workspace.
  void run(const Tensor& x, SpratRouteJob route, SpratCombineJob combine) {
    const int64_t tokens = route.slots.tokens, rows = up_.m, k = up_.weight.k;
    const int64_t inner = down_.weight.k, float_bytes = x.element_size();
    const bool quantizes_x = token_element(up_.weight), quantizes_h = token_element(down_.weight);
    up_.x_stride = k, down_.x_stride = inner;

    const int64_t tiles = reserve(sizeof(SpratRowTile) * rows), tile_count = reserve(4);
    const int64_t slot_rows = reserve(4 * rows), row_scales = reserve(4 * rows);
    const int64_t token_codes = reserve(quantizes_x * tokens * k), scales = reserve(4 * tokens);
    // The second GEMM's output takes the place of the first one's input.
    const int64_t outer = reserve(rows * at_least(k, down_.weight.n) * float_bytes);
    const int64_t hidden = reserve(rows * inner * float_bytes);
    const int64_t hidden_codes = reserve(quantizes_h * rows * inner);
    const int64_t workspace = reserve(at_least(workspace_bytes(up_), workspace_bytes(down_)));
    const Tensor room = allocate_beside(x, {bytes_}, aoti_torch_dtype_uint8());
    start_ = static_cast<uint8_t*>(room.data_ptr());

    up_.routing.tiles = at<SpratRowTile>(tiles), up_.routing.tile_count = at<int32_t>(tile_count);
    route.routing = down_.routing = up_.routing;
    down_.routing.is_settled = true;
    route.slots.rows = at<int32_t>(slot_rows);
    if (quantizes_x) {
      quantize_for(up_, tokens, route.x, route.x_stride, at(token_codes), at<float>(scales),
                   backend_, context_);
      route.x = at(token_codes), route.x_stride = k, route.x_bytes = 1;
      route.scales = at<float>(scales);
      up_.epilogue.token_scales = route.gathered_scales = at<float>(row_scales);
    }
    // A GEMM that quantizes its input can gather it on the way.
    if (has_block_activations(up_.weight) && !route.orders) {
      up_.x = route.x, up_.x_stride = route.x_stride;
      up_.row_tokens = route.row_tokens = at<int32_t>(outer);
    } else {
      up_.x = route.gathered = at(outer);
    }
    check_backend(backend_.route(&route, context_));

    down_.x = up_.y = at(hidden);
    check_backend(backend_.gemm(&up_, at(workspace), context_));
    if (quantizes_h) {
      quantize_for(down_, rows, up_.y, inner, at(hidden_codes), at<float>(row_scales), backend_,
                   context_);
      down_.x = at(hidden_codes), down_.epilogue.token_scales = at<float>(row_scales);
    }
    combine.y = down_.y = at(outer);
    check_backend(backend_.gemm(&down_, at(workspace), context_));
    combine.slots = route.slots;
    check_backend(backend_.combine(&combine, context_));
  }

 private:
  // One allocation holds everything, since each costs microseconds.
  int64_t reserve(int64_t bytes) { return std::exchange(bytes_, round_up(bytes_ + bytes, 256)); }

  template <class Element = uint8_t>
  Element* at(int64_t offset) const {
    return reinterpret_cast<Element*>(start_ + offset);
  }

  int64_t workspace_bytes(const SpratProblem& problem) const {
    int64_t bytes = 0;
    check_backend(backend_.workspace_bytes(&problem, context_, &bytes));
    return bytes;
  }

  const SpratBackend& backend_;
  const SpratContext* const context_;
  SpratProblem up_, down_;
  int64_t bytes_ = 0;
  uint8_t* start_ = nullptr;
};

void make_contiguous(Tensor& tensor) {
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
}

SpratProblem problem_of(const Tensor& x, const Tensor& packed, MaybeTensor& bias,
                        const Fields& fields, const SpratBackend& backend, int device) {
  SpratProblem problem{};
  const SpratWeight& weight = problem.weight = weight_from(fields);
  problem.element = float_element(x, "the input");
  check_backend(backend.supports(&weight, problem.element, device));
  problem.packed = checked_packed(packed, backend, weight, x);
  if (bias) {
    make_contiguous(*bias);
    problem.epilogue.bias =
        checked_bytes(*bias, weight.experts * weight.n * bias->element_size(), x, "the bias");
    problem.epilogue.bias_element = float_element(*bias, "the bias");
  }
  return problem;
}

// x is [tokens, k], and ids and weights are [tokens, top_k]. `plans` is empty, or
// has the rows of a tile and each GEMM's plan; 0 forces nothing.
Tensor experts(Tensor x, Tensor ids, Tensor weights, Tensor up_packed, MaybeTensor up_bias,
               MaybeTensor orders, Tensor down_packed, MaybeTensor down_bias, Text name,
               Fields up_fields, Fields down_fields, int64_t activation, std::vector<double> gate,
               int64_t choices, Fields plans, MaybeTensor up_signs, MaybeTensor down_signs) {
  const SpratBackend& backend = loaded_backend(name);
  const DeviceScope scope(up_packed, backend);
  const int device = scope.context()->device;
  SpratProblem up = problem_of(x, up_packed, up_bias, up_fields, backend, device);
  SpratProblem down = problem_of(x, down_packed, down_bias, down_fields, backend, device);
  const int64_t count = up.weight.experts, k = up.weight.k;
  check(up.weight.n == down.weight.k << !gate.empty() && down.weight.experts == count &&
            count <= SPRAT_MOST_EXPERTS && choices >= count,
        "the two weights do not make a layer of at most ", SPRAT_MOST_EXPERTS, " experts");
  check(x.dim() == 2 && x.size(1) == k && ids.dim() == 2 && ids.size(0) == x.size(0) &&
            ids.size(1) > 0 && weights.dim() == 2 && weights.size(0) == x.size(0),
        "the input must be [tokens, ", k, "], and the ids and weights [tokens, top_k]");
  check(ids.scalar_type() == ScalarType::Long || ids.scalar_type() == ScalarType::Int,
        "the ids must be int32 or int64");
  check(ids.numel() <= kLargestDimension, "a call takes at most 2^30 ids");
  Tensor sums = allocate_beside(x, {x.size(0), down.weight.n}, dtype_of(down.element));
  if (ids.numel() == 0) return sums;

  up.m = down.m = ids.numel();
  up.epilogue.activation = activation;
  up.epilogue.gate = gate_from(gate);
  up.rotation = rotation_from(up_signs, x, up.weight);
  down.rotation = rotation_from(down_signs, x, down.weight);
  plans.resize(3);
  up.plan = plans[1], down.plan = plans[2];
  up.routing.tokens = x.size(0), up.routing.choices = choices;
  up.routing.tile_rows = plans[0] > 0 ? at_most(plans[0], up.m) : backend.tile_rows(&up);
  check(up.routing.tile_rows > 0, name, " has no kernel for experts");
  down.routing = up.routing;

  make_contiguous(ids), make_contiguous(weights);
  SpratRouteJob route{};
  route.slots = {up.routing.tokens, int32_t(ids.size(1)), nullptr};
  route.id_bytes = ids.element_size(), route.experts = count;
  route.ids = checked_bytes(ids, up.m * route.id_bytes, x, "the ids");
  route.x_stride = make_rows(x), route.x = x.data_ptr();
  route.k = k, route.x_bytes = x.element_size();
  if (orders) {
    route.orders = static_cast<int32_t*>(checked_bytes(*orders, 4 * count * k, x, "the orders"));
  }
  SpratCombineJob combine{};
  combine.weights = checked_bytes(weights, up.m * weights.element_size(), x, "the ids' weights");
  combine.weight_element = float_element(weights, "the ids' weights");
  combine.element = down.element, combine.n = down.weight.n, combine.sums = sums.data_ptr();
  ExpertsCall(backend, scope, up, down).run(x, route, combine);
  return sums;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def(
      "experts(Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor? up_bias, Tensor? orders, "
      "Tensor down, Tensor? down_bias, str backend, int[] up_spec, int[] down_spec, "
      "int activation, float[] gate, int choices, int[] plans=[], Tensor? up_signs=None, "
      "Tensor? down_signs=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { library.impl("experts", TORCH_BOX(&experts)); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { library.impl("experts", TORCH_BOX(&experts)); }

}  // namespace sprat
