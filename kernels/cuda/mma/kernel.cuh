// The kernels of the `cuda` back end, and their launch.
#pragma once

#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/mma/mainloop.cuh"

namespace sprat::cuda::mma {

// The accumulators of a split K, as [split][pair of tokens][pair of channels] lanes' fragments.
struct Partials {
  uint4* data;
  int split_k, token_pairs, channel_pairs, tile_tokens;

  SPRAT_DEVICE uint4& at(int split, int token, int channel) const {
    return data[(split * token_pairs + token / 2) * channel_pairs + channel / 2];
  }
};

// Adds the second slice's accumulators to the first's, through the drained ring.
template <class Decoder, int Tokens>
SPRAT_DEVICE void merge_slices(const WarpPlace& place, uint4* exchange,
                               StripAccumulators<Decoder, Tokens>& accumulators) {
  constexpr int kSliceThreads = kThreads / 2, kTokenFragments = Tokens / kFragmentTokens;
  exchange += threadIdx.x % kSliceThreads;
  const auto each_fragment = [&](auto visit) {
#pragma unroll
    for (int index = 0; index < kStripFragments * kTokenFragments; ++index) {
      auto* fragment = accumulators[index / kTokenFragments] + index % kTokenFragments * 4;
      visit(fragment, exchange[index * kSliceThreads]);
    }
  };
  __syncthreads();
  if (place.slice == 1) each_fragment([](auto* mine, uint4& slot) { slot = fragment_at(mine); });
  __syncthreads();
  if (place.slice == 0) each_fragment([](auto* mine, uint4& slot) { accumulate(mine, slot); });
}

template <class Decoder, int Tokens, int Slices, int Stages>
SPRAT_DEVICE void compute_tile(const Gemm& gemm, TileGrid grid, const Partials& partials) {
  extern __shared__ uint4 shared[];
  constexpr Tile kTile{Tokens, Slices};
  const int split = blockIdx.x % partials.split_k, warp = threadIdx.x / kWarpThreads;
  const TileIndex tile = grid[blockIdx.x / partials.split_k];
  if (gemm.is_grouped() && tile.tokens >= *gemm.routing.tile_count) return;
  const WarpPlace place{warp,
                        int(threadIdx.x % kWarpThreads),
                        warp / kTile.strips(),
                        tile.channels * kTile.channels() + warp % kTile.strips() * kStripChannels,
                        tile.tokens,
                        gemm.row_tile(tile.tokens, Tokens)};

  StripAccumulators<Decoder, Tokens> accumulators = {};
  run_mainloop<Stages>(gemm, place, nth_range(kTile.steps(gemm.layout), split, partials.split_k),
                       reinterpret_cast<Stage<Decoder, Tokens, Slices>*>(shared), accumulators);
  pdl_launch_dependents();
  if constexpr (Slices == 2)
    merge_slices<Decoder, Tokens>(place, reinterpret_cast<uint4*>(shared), accumulators);
  if (place.slice != 0) return;

  const Range tokens{place.rows.begin + lane_token(place.lane), place.rows.end};
  const auto channel_of = [&](int fragment) {
    return place.first_channel + fragment * kFragmentChannels + lane_channel(place.lane);
  };
  if (partials.split_k == 1) {
    using Writer = ChannelPairWriter<Decoder>;
    return Writer::template write_columns<kStripFragments>(
        gemm, tokens, accumulators,
        [&](int fragment) { return Writer(gemm, place.rows.expert, channel_of(fragment)); },
        [&](int row) { return load_token_scales<Decoder>(gemm, tokens, row); });
  }
  const int partial_token = tile.tokens * Tokens + lane_token(place.lane);
#pragma unroll
  for (int fragment = 0; fragment < kStripFragments; ++fragment) {
#pragma unroll
    for (int t = 0; t < Tokens; t += kFragmentTokens) {
      if (tokens.begin + t >= tokens.end || channel_of(fragment) >= gemm.n) continue;
      partials.at(split, partial_token + t, channel_of(fragment)) =
          fragment_at(accumulators[fragment] + t / 2);
    }
  }
}

// The decoder that the code for this architecture runs.
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
template <class Decoder>
using Native = typename ForInt4Cores<Decoder>::type;
#else
template <class Decoder>
using Native = Decoder;
#endif

template <class Decoder, int Tokens, int Slices>
__global__ void __launch_bounds__(kThreads, (Tile{Tokens, Slices}.resident()))
    gemm_kernel(const __grid_constant__ Gemm gemm, TileGrid grid, Partials partials) {
#ifdef __CUDA_ARCH__
  if constexpr ((Decoder::Atom::kInput == SPRAT_BF16 || Decoder::Atom::kSparse) &&
                __CUDA_ARCH__ < 800) {
    __trap();  // The host refuses these on 7.5 before it gets here.
  } else {
    compute_tile<Native<Decoder>, Tokens, Slices, stage_count(__CUDA_ARCH__ / 10, Decoder::kWords)>(
        gemm, grid, partials);
  }
#endif
}

// A kernel of its own needs no lock and no zeroed counter, so the workspace can come straight from
// the allocator, and the order of the additions is fixed.
template <class Decoder>
__global__ void __launch_bounds__(kThreads)
    add_partials(const __grid_constant__ Gemm gemm, Partials partials) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int token = index / partials.channel_pairs * 2,
            channel = index % partials.channel_pairs * 2;
  // The GEMM has started, so all that came before it is done, and only its sums must be waited for.
  const int tile = token / partials.tile_tokens;
  if (gemm.is_grouped() && tile >= *gemm.routing.tile_count) return;
  const SpratRowTile rows = gemm.row_tile(tile, partials.tile_tokens);
  const Range tokens{rows.begin + token - tile * partials.tile_tokens, rows.end};
  if (tokens.begin >= tokens.end || channel >= gemm.n) return;
  const ChannelPairWriter<Native<Decoder>> writer(gemm, rows.expert, channel);
  const float2 token_scales = load_token_scales<Native<Decoder>>(gemm, tokens, 0);
  pdl_wait();
  typename Decoder::Atom::Accumulator accumulators[4] = {};
#pragma unroll 8
  for (int split = 0; split < partials.split_k; ++split) {
    accumulate(accumulators, partials.at(split, token, channel));
  }
  writer.write(tokens, accumulators, [&](int) { return token_scales; });
}

template <class Decoder, int TileNumber = 0>
void launch(const Gemm& gemm, const Plan& plan, void* workspace, const SpratContext& context) {
  if constexpr (TileNumber + 1 < std::size(kTiles) - Decoder::kScalesAccumulators) {
    if (plan.tile != TileNumber) {
      return launch<Decoder, TileNumber + 1>(gemm, plan, workspace, context);
    }
  }
  constexpr Tile kTile = kTiles[TileNumber];
  constexpr auto kKernel = gemm_kernel<Decoder, kTile.tokens, kTile.slices>;
  constexpr int kStageBytes = sizeof(Stage<Decoder, kTile.tokens, kTile.slices>);
  static_assert(stage_count(75, Decoder::kWords) * kStageBytes <= 64 << 10, "7.5 has 64 KB");
  static_assert(stage_count(86, Decoder::kWords) * kStageBytes <= 99 << 10,
                "8.6, 8.9 and 12.0 have 99 KB");

  const int architecture = code_architecture(context.device);
  const int shared_bytes = stage_count(architecture, Decoder::kWords) * kStageBytes;
  const TileGrid grid = plan.grid(gemm);
  const Partials partials{static_cast<uint4*>(workspace), plan.split_k,
                          int(plan.partial_tokens(gemm) / 2),
                          gemm.layout.panels * kPanelChannels / 2, kTile.tokens};
  allow_shared_bytes<kKernel>(shared_bytes);
  Launch{grid.count() * plan.split_k, kThreads, shared_bytes}(context.stream, kKernel, gemm, grid,
                                                              partials);
  if (plan.split_k == 1) return;
  // Only this kernel uses PDL. The first would then crowd onto whichever multiprocessors were
  // free at the time, and could take twice as long.
  const bool pdl = architecture >= 90;
  Launch{ceil_div(partials.token_pairs * partials.channel_pairs, kThreads), kThreads, 0, pdl}(
      context.stream, add_partials<Decoder>, gemm, partials);
}

}  // namespace sprat::cuda::mma
