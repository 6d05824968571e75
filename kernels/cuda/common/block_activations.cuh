// The quantizers of activations that have a scale for each block, for the back ends without
// block-scaled tensor cores. MX and NVFP4 values stay in x's type, times their blocks' scales.
#pragma once

#include "cuda/common/token_ctas.cuh"
#include "numeric/nvfp4.h"

namespace sprat::cuda {

constexpr int kInputThreads = 256;

// The result's rows are `stride` vectors of 16 bytes.
struct BlockJob : SpratActivations {
  int stride;
  const int32_t* row_tokens;  // As in SpratProblem, of this many tokens.
  int tokens;

  SPRAT_DEVICE int64_t token_of(int64_t row) const { return token_of_row(row_tokens, tokens, row); }
  SPRAT_DEVICE uint4* codes_of(int64_t row) const {
    return static_cast<uint4*>(codes) + row * stride;
  }

  template <bool Aligned>
  SPRAT_DEVICE uint4 piece(int64_t token, int number) const {
    return piece_of_token<Aligned>(*this, token, number * kPieceInputs);
  }
};

// A thread takes a piece.
template <bool Aligned>
__global__ void __launch_bounds__(kInputThreads) quantize_to_mx(const BlockJob job) {
  const unsigned parts = ceil_div(job.stride, kInputThreads);
  const int64_t row = blockIdx.x / parts;
  const int at = blockIdx.x % parts * kInputThreads + threadIdx.x;
  begin_token_cta();
  const uint4 piece = job.piece<Aligned>(job.token_of(row), at);
  const MxBlock block = block_of_piece(piece, job.x_element, job.code_element);
  const auto rounded = [&](uint32_t pair) {
    const float2 before = widen(pair, job.x_element);
    return round_pair({block.rounded(before.x), block.rounded(before.y)}, job.x_element);
  };
  if (at >= job.stride) return;
  job.codes_of(row)[at] = {rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
}

// A CTA takes a token, and a thread a piece at a time.
template <bool Aligned>
__global__ void __launch_bounds__(kMostThreads) quantize_to_nvfp4(const BlockJob job) {
  begin_token_cta();
  const int64_t source = job.token_of(blockIdx.x);
  const TokenScale token =
      nvfp4_token_scale(largest_in_token<Aligned>(job, source), job.fixed_scale);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = token.scale;
  for (int at = threadIdx.x; at < round_up(job.stride, kWarpThreads); at += blockDim.x) {
    const uint4 piece = job.piece<Aligned>(source, at);
    const Nvfp4Block block(largest_in_lanes<kNvfp4Block / kPieceInputs>(piece, job.x_element),
                           token);
    const auto rounded = [&](uint32_t pair) {
      const float2 before = widen(pair, job.x_element);
      return round_pair({block.rounded(before.x), block.rounded(before.y)}, job.x_element);
    };
    if (at >= job.stride) break;
    job.codes_of(blockIdx.x)[at] = {rounded(piece.x), rounded(piece.y), rounded(piece.z),
                                    rounded(piece.w)};
  }
}

// A thread takes two pieces. Tokens are found by their place in the GEMM's tiles, which is where
// their scales go.
constexpr int kFp8BlockThreads = kFp8Block / kPieceInputs / 2;

template <bool Aligned>
__global__ void __launch_bounds__(kInputThreads)
    quantize_to_fp8_blocks(BlockJob job, const __grid_constant__ Gemm gemm, TokenTiles tiles,
                           unsigned tile_ctas) {
  job.rotation = {};  // Its lanes do not hold neighbouring pieces.
  const unsigned tile = blockIdx.x / tile_ctas,
                 row_threads = gemm.layout.k_tiles * kFp8BlockThreads;
  const unsigned index = blockIdx.x % tile_ctas * kInputThreads + threadIdx.x;
  const int row = index / row_threads, at = index % row_threads;
  begin_token_cta();
  const SpratRowTile rows = gemm.row_tile(tile, tiles.rows);
  // One test, so that its loads overlap. A warp stays whole for its shuffles.
  const bool is_listed = !gemm.is_grouped() || tile < *gemm.routing.tile_count;
  if (!__any_sync(~0u, is_listed & (row < unsigned(rows.end) - rows.begin))) return;
  const int64_t token = job.token_of(min(rows.begin + row, rows.end - 1));
  const uint4 pieces[] = {job.piece<Aligned>(token, 2 * at), job.piece<Aligned>(token, 2 * at + 1)};
  const TokenScale block(
      largest_in_lanes<kFp8BlockThreads>(pieces[0], job.x_element, largest_pair(pieces[1])),
      SPRAT_E4M3);
  if (rows.begin + row >= rows.end || at >= job.stride) return;
  const uint2 first = encode_piece(pieces[0], job.x_element, block, SPRAT_E4M3),
              second = encode_piece(pieces[1], job.x_element, block, SPRAT_E4M3);
  job.codes_of(rows.begin + row)[at] = {first.x, first.y, second.x, second.y};
  if (at % kFp8BlockThreads != 0) return;
  job.scales[gemm.input_scale_index(tile, at / kFp8BlockThreads, tiles.tokens) + row] = block.scale;
}

inline Launch input_ctas(int64_t ctas, const SpratContext& context) {
  return {ctas, kInputThreads, 0, /*pdl=*/code_architecture(context.device) >= 90};
}

inline void launch_mx_quantizer(const BlockJob& job, const SpratContext& context) {
  input_ctas(job.m * ceil_div(job.stride, kInputThreads), context)(
      context.stream, has_aligned_pieces(job) ? quantize_to_mx<true> : quantize_to_mx<false>, job);
}

inline void launch_nvfp4_quantizer(const BlockJob& job, const SpratContext& context) {
  token_ctas(job, job.m, kPieceInputs, context)(
      context.stream, has_aligned_pieces(job) ? quantize_to_nvfp4<true> : quantize_to_nvfp4<false>,
      job);
}

inline void launch_fp8_block_quantizer(const BlockJob& job, const Gemm& gemm, TokenTiles tiles,
                                       const SpratContext& context) {
  const int64_t tile_ctas =
      ceil_div(int64_t{tiles.rows} * gemm.layout.k_tiles * kFp8BlockThreads, kInputThreads);
  require(tile_ctas * kInputThreads <= UINT32_MAX, "a tile of tokens has too many inputs");
  input_ctas(tiles.count * tile_ctas, context)(
      context.stream,
      has_aligned_pieces(job) ? quantize_to_fp8_blocks<true> : quantize_to_fp8_blocks<false>, job,
      gemm, tiles, unsigned(tile_ctas));
}

}  // namespace sprat::cuda
