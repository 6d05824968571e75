// The GEMM kernels, and their launch.
#pragma once

#include "rocm/mainloop.h"
#include "rocm/output.h"

namespace sprat::rocm {

constexpr int kPanelQuads = kPanelChannels / 4;

// Tiles that run at one time share their weights.
SPRAT_DEVICE Tile tile_of_block(const Gemm& gemm) {
  const int token_tile = block_index() % gemm.token_tiles, rest = block_index() / gemm.token_tiles;
  const int split = rest % gemm.splits, blocks = gemm.layout.blocks;
  return {rest / gemm.splits, token_tile * gemm.tile_tokens, split, blocks * split / gemm.splits,
          blocks * (split + 1) / gemm.splits};
}

template <class Format, int Tokens>
SPRAT_KERNEL void gemm_kernel(Gemm gemm) {
  using Loop = Mainloop<Format, Tokens>;
  using Quad = typename Format::Atom::Sums;
  union Shared {
    typename Loop::Block stages[2];
    Quad sums[Tokens][kPanelQuads + 1];
  };
  SPRAT_SHARED Shared shared;
  const Tile tile = tile_of_block(gemm);
  typename Loop::Sums sums = {};
  Loop(gemm).run(tile, shared.stages, sums);

  // A trip through shared memory turns a lane's few channels of many tokens into rows of y.
  sync_block();
  const int lane = thread_index() % kWaveLanes;
  SPRAT_UNROLL_ON_GPU for (int index = 0; index < kWaveFragments * Tokens / kFragmentSide;
                           ++index) {
    const int fragment = index % kWaveFragments, t = index / kWaveFragments;
    shared.sums[t * kFragmentSide + lane % kFragmentSide]
               [fragment_channel(fragment) / 4 + lane / kFragmentSide] = sums[fragment][t];
  }
  sync_block();

  const int quad = thread_index() % kPanelQuads, channel = tile.panel * kPanelChannels + 4 * quad;
  const int tokens = at_most(gemm.problem.m - tile.first_token, Tokens);
  const QuadWriter writer(gemm, channel, Format::Atom::kSumFactor);
  for (int row = thread_index() / kPanelQuads; row < tokens; row += kThreads / kPanelQuads) {
    const int token = tile.first_token + row;
    if (gemm.splits == 1) {
      writer.write(token, shared.sums[row][quad]);
    } else {
      static_cast<Quad*>(gemm.partials)[gemm.partial_index(tile.split, token, channel) / 4] =
          shared.sums[row][quad];
    }
  }
}

// A kernel of its own needs no lock and no zeroed counter, and fixes the order of the additions.
template <class Atom>
SPRAT_KERNEL void add_partials(Gemm gemm) {
  const int index = block_index() * kThreads + thread_index(),
            quads = gemm.layout.panels * kPanelQuads;
  const int token = index / quads, channel = index % quads * 4;
  if (token >= gemm.problem.m) return;
  const auto* partials = static_cast<const typename Atom::Sums*>(gemm.partials);
  typename Atom::Sums sums = {};
  for (int split = 0; split < gemm.splits; ++split)
    sums += partials[gemm.partial_index(split, token, channel) / 4];
  QuadWriter(gemm, channel, Atom::kSumFactor).write(token, sums);
}

inline void launch_gemm(const Gemm& gemm, const SpratContext& context) {
  with_format(gemm.problem.weight, gemm.problem.element, [&]<class Format>(Format) {
    const bool few = gemm.tile_tokens == Gemm::kFewTokens;
    launch(few ? gemm_kernel<Format, Gemm::kFewTokens> : gemm_kernel<Format, Gemm::kManyTokens>,
           gemm.tiles() * gemm.splits, context, gemm);
    if (gemm.splits == 1) return;
    launch(add_partials<typename Format::Atom>,
           ceil_div(gemm.problem.m * gemm.layout.panels * kPanelQuads, kThreads), context, gemm);
  });
}

}  // namespace sprat::rocm
