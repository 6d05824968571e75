// The `cuda` back end: every NVIDIA GPU from 7.5 on.
#include "cuda/common/backend.h"
#include "cuda/common/recent_plans.h"
#include "cuda/decoders/table.cuh"
#include "cuda/mma/plan.h"

namespace sprat::cuda::mma {
namespace {

Plan plan_for(const Gemm& gemm, int forced, const SpratContext& context) {
  const Partition partition = partition_of(context);
  const auto choose = [&] { return choose_plan(gemm, partition.device, forced); };
  return forced > 0 ? choose() : recent_plan(gemm, partition, choose);
}

struct Backend : CommonBackend {
  static std::string probe(int device) {
    const int capability = device_facts(device).capability;
    if (capability < 75) {
      throw std::runtime_error("it needs compute capability 7.5 or later, and this GPU has " +
                               capability_name(capability));
    }
    return "mma.sync, code for " + capability_name(code_architecture(device));
  }

  static void check_support(const SpratWeight& weight, int element, int device) {
    CommonBackend::check_support(weight, element, device);
    require(element != SPRAT_BF16 || code_architecture(device) >= 80,
            "bfloat16 needs compute capability 8.0 or later; use float16");
    require(!weight.quant.sparse || code_architecture(device) >= 80,
            "2:4 sparsity needs compute capability 8.0 or later");
  }

  static int tile_rows(const SpratProblem& problem) { return choose_tile_rows(Gemm(problem)); }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext& context) {
    check_gpu_tokens(problem.m);
    const Gemm gemm(problem);
    const Plan plan = plan_for(gemm, problem.plan, context);
    return input_copy_bytes(problem, plan.token_tiles(gemm)) + plan.partial_bytes(gemm);
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    Gemm gemm(problem);
    const Plan plan = plan_for(gemm, problem.plan, context);
    void* partials = prepare_input(problem, plan.token_tiles(gemm), workspace, context, gemm);
    launch_decoder(problem.weight, gemm, plan, partials, context);
  }
};

}  // namespace
}  // namespace sprat::cuda::mma

SPRAT_EXPORT_BACKEND(sprat::ForEachExpert<sprat::cuda::mma::Backend>)
