// The GEMM kernels, and their launch.
#pragma once

#include "rocm/mainloop.h"
#include "rocm/output.h"

namespace sprat::rocm {

constexpr int kPanelQuads = kPanelChannels / 4;

// Tiles that run at one time share their weights.
SPRAT_DEVICE Tile tile_of_cta(const Gemm& gemm) {
  const int token_tile = cta_index() % gemm.token_tiles, rest = cta_index() / gemm.token_tiles;
  const int split = rest % gemm.split_k, k_tiles = gemm.layout.k_tiles;
  return {rest / gemm.split_k, token_tile * gemm.tile_tokens, split, k_tiles * split / gemm.split_k,
          k_tiles * (split + 1) / gemm.split_k};
}

template <class Kernel, int Tokens>
SPRAT_KERNEL void gemm_kernel(Gemm gemm) {
  using Loop = Mainloop<Kernel, Tokens>;
  using Quad = typename Kernel::Atom::Accumulators;
  union Shared {
    typename Loop::Block stages[2];
    Quad accumulators[Tokens][kPanelQuads + 1];
  };
  SPRAT_SHARED Shared shared;
  Tile tile = tile_of_cta(gemm);
  if (const SpratRouting& routing = gemm.problem.routing; routing.tile_rows) {
    if (tile.first_token / Tokens >= *routing.tile_count) return;
    const SpratRowTile rows = routing.tiles[tile.first_token / Tokens];
    tile.first_token = rows.begin;
    gemm.problem = problem_of_expert(gemm.problem, rows.expert, gemm.layout.bytes());
    gemm.problem.m = rows.end;
  }
  typename Loop::Accumulators accumulators = {};
  Loop(gemm).run(tile, shared.stages, accumulators);

  // A trip through shared memory turns a lane's few channels of many tokens into rows of y.
  sync_cta();
  const int lane = thread_index() % kWaveLanes;
  SPRAT_UNROLL_ON_GPU for (int index = 0; index < kWaveFragments * Tokens / kFragmentSide;
                           ++index) {
    const int fragment = index % kWaveFragments, t = index / kWaveFragments;
    shared.accumulators[t * kFragmentSide + lane % kFragmentSide]
                       [fragment_channel(fragment) / 4 + lane / kFragmentSide] =
        accumulators[fragment][t];
  }
  sync_cta();

  const int quad = thread_index() % kPanelQuads, channel = tile.panel * kPanelChannels + 4 * quad;
  const int tokens = at_most(gemm.problem.m - tile.first_token, Tokens);
  const QuadWriter writer(gemm, channel, Kernel::Atom::kAccumulatorFactor);
  for (int row = thread_index() / kPanelQuads; row < tokens; row += kThreads / kPanelQuads) {
    const int token = tile.first_token + row;
    if (gemm.split_k == 1) {
      writer.write(token, shared.accumulators[row][quad]);
    } else {
      static_cast<Quad*>(gemm.partials)[gemm.partial_index(tile.split, token, channel) / 4] =
          shared.accumulators[row][quad];
    }
  }
}

// A kernel of its own needs no lock and no zeroed counter, and fixes the order of the additions.
template <class Atom>
SPRAT_KERNEL void add_partials(Gemm gemm) {
  const int index = cta_index() * kThreads + thread_index(),
            quads = gemm.layout.panels * kPanelQuads;
  const int token = index / quads, channel = index % quads * 4;
  if (token >= gemm.problem.m) return;
  const auto* partials = static_cast<const typename Atom::Accumulators*>(gemm.partials);
  typename Atom::Accumulators accumulators = {};
  for (int split = 0; split < gemm.split_k; ++split)
    accumulators += partials[gemm.partial_index(split, token, channel) / 4];
  QuadWriter(gemm, channel, Atom::kAccumulatorFactor).write(token, accumulators);
}

inline void launch_gemm(const Gemm& gemm, const SpratContext& context) {
  with_kernel(gemm.problem.weight, gemm.problem.element, [&]<class Kernel>(Kernel) {
    const bool few = gemm.tile_tokens == Gemm::kFewTokens;
    launch(few ? gemm_kernel<Kernel, Gemm::kFewTokens> : gemm_kernel<Kernel, Gemm::kManyTokens>,
           gemm.tiles() * gemm.split_k, context, gemm);
    if (gemm.split_k == 1) return;
    launch(add_partials<typename Kernel::Atom>,
           ceil_div(gemm.problem.m * gemm.layout.panels * kPanelQuads, kThreads), context, gemm);
  });
}

}  // namespace sprat::rocm
