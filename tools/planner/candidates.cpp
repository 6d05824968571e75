// The plans that each CUDA back end would choose among on an H100, for candidates.py.
#include <cstring>

#include "cuda/mma/plan.h"
#include "cuda/sm90a/plan.h"

using namespace sprat::cuda;

namespace {

constexpr sm90a::Machine kH100{{90, 132, 228 << 10},
                               {0, 132, 132, 117, 120, 110, 102, 105, 120},
                               {0, 0, 264, 237, 248, 235, 234, 224, 240}};

struct Candidate {
  double estimate;
  int64_t tokens, split_k, multicast, clusters, stream_k_tiles, stages, tiles, shared_bytes,
      workspace, window;
};

Gemm gemm_of(const SpratWeight& weight, int64_t m) {
  SpratProblem problem{};
  problem.weight = weight, problem.m = m, problem.element = SPRAT_BF16;
  return Gemm(problem);
}

template <class Costs>
Costs costs_from(const double* values) {
  Costs costs;
  if (values) std::memcpy(static_cast<void*>(&costs), values, sizeof costs);
  return costs;
}

}  // namespace

// Each returns how many it wrote. Null `costs` are the built-in ones.
extern "C" int sm90a_candidates(const SpratWeight* weight, int64_t m, const double* costs,
                                Candidate* out) {
  const Gemm gemm = gemm_of(*weight, m);
  const auto plans = sm90a::candidates(gemm, kH100);
  for (const sm90a::Plan& candidate : plans) {
    const sm90a::Plan plan = sm90a::refined(candidate, gemm, kH100);
    const sm90a::Tile tile = sm90a::tile_for(plan.tile, gemm);
    *out++ = {sm90a::estimate(candidate, gemm, kH100, costs_from<sm90a::Costs>(costs)),
              tile.tokens,
              plan.split_k,
              plan.multicast,
              plan.clusters,
              plan.stream_k_tiles,
              plan.stages,
              plan.grid(gemm).count(),
              sm90a::SharedLayout(plan, gemm, plan.stages).bytes,
              sm90a::fixup_bytes(plan, gemm),
              plan.window};
  }
  return plans.size();
}

extern "C" int cuda_candidates(const SpratWeight* weight, int64_t m, const double* costs,
                               Candidate* out) {
  const Gemm gemm = gemm_of(*weight, m);
  const auto plans = mma::candidates(gemm);
  for (const mma::Plan& plan : plans) {
    *out++ = {mma::estimate(plan, gemm, kH100.device, costs_from<mma::Costs>(costs)),
              mma::kTiles[plan.tile].tokens,
              plan.split_k,
              1,
              0,
              0,
              0,
              plan.grid(gemm).count(),
              0,
              plan.partial_bytes(gemm),
              0};
  }
  return plans.size();
}
