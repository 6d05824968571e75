// The `rocm` back end: AMD's gfx90a, gfx942 and gfx950.
#include "abi/limits.h"
#include "numeric/experts.h"
#include "rocm/block_activations.h"
#include "rocm/dequantize.h"
#include "rocm/kernel.h"
#include "rocm/pack.h"
#include "rocm/routing.h"

namespace sprat::rocm {
namespace {

struct Backend {
  static constexpr int kDeviceType = rocm::kDeviceType;
  static constexpr const char* kLayout = "waves128";

  // The caller compares the GPU's name with our architectures: some versions of HIP abort when they
  // are asked about a kernel that has no code for it.
  static std::string probe(int device) {
    return "MFMA, on " + std::to_string(compute_units(device)) + " compute units";
  }

  static void quantize_activations(const SpratActivations& job, const SpratContext& context) {
    check_gpu_activations(job);
    launch(quantize_token, job.m, context, job);
  }

  static void sparsify_activations(const SpratSparseActivations& job, const SpratContext& context) {
    check_gpu_activations(job.activations);
    launch(sparsify_token, round_up(job.activations.m, kPanelChannels), context, job);
  }

  static void check_support(const SpratWeight& weight, int element, int) {
    format_number(weight);
    check_gpu_limits(weight, element);
  }

  static int64_t packed_bytes(const SpratWeight& weight) { return Layout(weight).bytes(); }
  static constexpr auto pack = launch_convert<true>;

  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context) {
    launch_convert<false>(weight, to, const_cast<void*>(from), context);
  }

  static void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                         const SpratContext& context) {
    const int64_t tiles = ceil_div(slab.channels, kPanelChannels) * ceil_div(slab.inputs, kTileK);
    launch(dequantize_k_tile, kDequantizingCtas * tiles, context, weight,
           static_cast<const uint8_t*>(from), slab);
  }

  static void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
                      const SpratContext& context) {
    launch(look_up_id, job.count * ctas_of_id(weight), context, weight,
           static_cast<const uint8_t*>(from), job);
  }

  static int tile_rows(const SpratProblem& problem) {
    const bool few = problem.m <= int64_t{Gemm::kFewTokens} * problem.routing.choices;
    return few ? Gemm::kFewTokens : Gemm::kManyTokens;
  }

  static void route(const SpratRouteJob& job, const SpratContext& context) {
    const int ctas = at_most(job.slots.tokens * job.slots.top_k, 2 * compute_units(context.device));
    launch(route_slots, ctas, context, job, ctas);
  }

  static void combine(const SpratCombineJob& job, const SpratContext& context) {
    launch(combine_rows, ceil_div(job.slots.tokens * combined_pieces(job), kThreads), context, job);
  }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext& context) {
    require(problem.plan <= 0 && problem.routing.tile_rows <= Gemm::kManyTokens, kNoSuchPlan);
    check_gpu_tokens(problem.m);
    return BlockActivations(problem).bytes() +
           Gemm(problem, compute_units(context.device)).partial_bytes();
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    Gemm gemm(problem, compute_units(context.device));
    auto* room = static_cast<uint8_t*>(workspace);
    gemm.partials = room + BlockActivations(problem).bytes();
    if (has_block_activations(problem.weight)) quantize_blocks(gemm, room, context);
    launch_gemm(gemm, context);
  }
};

}  // namespace
}  // namespace sprat::rocm

#ifndef __HIP_DEVICE_COMPILE__
SPRAT_EXPORT_BACKEND(sprat::ForEachExpert<sprat::rocm::Backend>)
#endif
