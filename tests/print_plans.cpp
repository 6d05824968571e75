// For each line of m and the fields of a SpratWeight, prints the plans that an H100 would get, as
// JSON.
#include <cstdio>

#include "cuda/mma/plan.h"
#include "cuda/sm90a/plan.h"

int main() {
  using namespace sprat::cuda;
  const sm90a::Machine h100{{90, 132, 228 << 10}, {0, 132, 132, 117, 120, 110, 102, 105, 120}};
  SpratProblem problem{};
  SpratWeight& weight = problem.weight;
  problem.element = SPRAT_BF16;
  while (std::scanf("%ld %ld %ld %ld %ld %ld %ld %ld %ld %ld", &problem.m, &weight.n, &weight.k,
                    &weight.element, &weight.input_element, &weight.sparse, &weight.scale_element,
                    &weight.group_size, &weight.zero_point, &weight.mx_inputs) == 10) {
    const Gemm gemm(problem);
    const mma::Plan core = mma::choose_plan(gemm, h100.device);
    const sm90a::Plan plan = sm90a::choose_plan(gemm, h100);
    const sm90a::Tile tile = sm90a::tile_for(plan.tile, gemm);
    std::printf(R"({"core_tokens": %d, "core_splits": %d, "core_workspace": %ld, )",
                mma::kTiles[core.tile].tokens, core.splits, core.partial_bytes(gemm));
    std::printf(R"("tokens": %d, "splits": %d, "stages": %d, "clusters": %d, "shared_tiles": %d, )",
                tile.tokens, plan.splits, plan.stages, plan.clusters, plan.shared_tiles);
    std::printf(
        R"("panels": %d, "tiles": %ld, "shared_bytes": %d, "workspace": %ld, "tile_kinds": %zu})"
        "\n",
        plan.panels, plan.grid(gemm).count(),
        sm90a::SharedLayout(tile, gemm, plan.stages, plan.splits).bytes,
        sm90a::handover_bytes(plan), std::size(sm90a::kTiles));
  }
}
