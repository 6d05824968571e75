// A warp's own copy of its tile's token scales, which is fetched while the tile is multiplied.
// Reading them from global memory afterwards took longer than the rest of the epilogue.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/output.cuh"
#include "cuda/sm90a/pipeline.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
class StagedTokenScales {
 public:
  SPRAT_DEVICE StagedTokenScales(const Arguments& arguments, int warp, int lane)
      : scales_(reinterpret_cast<float*>(shared_memory + arguments.shared.token_scales) +
                warp * kTile.tokens),
        lane_(lane) {}

  SPRAT_DEVICE void fetch(const Gemm& gemm, int first_token) const {
    if (!has_token_scales_of<Decoder>(gemm)) return;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTile.tokens; first += kWarpThreads) {
      const int token = first + lane_;
      if (token >= kTile.tokens) break;
      copy_word_async(scales_ + token,
                      gemm.epilogue.token_scales + min(first_token + token, gemm.m - 1));
    }
  }

  SPRAT_DEVICE void wait() const {
    if constexpr (!Decoder::kTokenScales) return;
    wait_for_all_copies();
    __syncwarp();
  }

  // For a ChannelPairWriter that starts this many tokens into the tile.
  SPRAT_DEVICE auto from(int token) const {
    const float* first = scales_ + token + lane_token(lane_);
    return [first](int row) { return *reinterpret_cast<const float2*>(first + row); };
  }

 private:
  float* const scales_;
  const int lane_;
};

}  // namespace sprat::cuda::sm90a
