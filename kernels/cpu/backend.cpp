// The `cpu` back end: its table, and the choice of instruction set.
#include <cstdlib>

#include "abi/formats.h"
#include "cpu/layout.h"
#include "cpu/paths.h"
#include "cpu/quantize_activations.h"
#include "cpu/routing.h"
#include "cpu/sparsify_activations.h"
#include "cpu/staging.h"
#include "numeric/experts.h"

namespace sprat::cpu {
namespace {

// The fastest path that this processor has, unless SPRAT_CPU_ISA names one.
Path choose_path() {
  const char* variable = std::getenv("SPRAT_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string available;
  for (const Path& path : paths()) {
    if (!path.available) continue;
    if (wanted.empty() || wanted == path.name) return path;
    available += (available.empty() ? "" : ", ") + path.name;
  }
  throw std::runtime_error("SPRAT_CPU_ISA is " + wanted + ", but this processor has " + available);
}

const Path& chosen_path() {
  static const Path path = choose_path();
  return path;
}

Gemm* gemm_for(const SpratWeight& weight, int x_element) {
  const Path& path = chosen_path();
  const int input = token_element(weight);
  const int element = weight.quant.element;
  const bool inputs_fit_bf16 = weight.activation.element != SPRAT_NONE || x_element == SPRAT_BF16;
  const bool fits_bf16 = inputs_fit_bf16 && element != SPRAT_FP16 && !has_value_table(element);
  return (is_integer(input) ? path.integers
          : fits_bf16       ? path.bf16
                            : path.floats)(format_number(weight));
}

struct Backend {
  static constexpr int kDeviceType = SPRAT_CPU;
  static constexpr const char* kLayout = "strips64";

  static std::string probe(int) { return chosen_path().name; }

  static constexpr auto quantize_activations = cpu::quantize_activations;
  static constexpr auto sparsify_activations = cpu::sparsify_activations;

  static void check_support(const SpratWeight& weight, int element, int) {
    gemm_for(weight, element);
  }

  static int64_t packed_bytes(const SpratWeight& weight) { return Layout(weight).bytes(); }
  static constexpr auto pack = cpu::pack;
  static constexpr auto unpack = cpu::unpack;
  static constexpr auto dequantize = cpu::dequantize;
  static constexpr auto look_up = cpu::look_up;

  static int tile_rows(const SpratProblem&) { return kBatchTokens; }
  static constexpr auto route = cpu::route;
  static constexpr auto combine = cpu::combine;

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext&) {
    require(problem.plan <= 0 && problem.routing.tile_rows <= kBatchTokens, kNoSuchPlan);
    return staging_bytes(problem);
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    gemm_for(problem.weight, problem.element)(problem, workspace, context);
  }
};

}  // namespace
}  // namespace sprat::cpu

SPRAT_EXPORT_BACKEND(sprat::ForEachExpert<sprat::cpu::Backend>)
