// The multiply of `sm120a`. Both operands are codes already, so they go from a ring of cp.async
// stages to the tensor cores as they are. Tokens are operand A.
#pragma once

#include "cuda/blackwell/product.h"
#include "cuda/common/copies.cuh"
#include "cuda/common/gemm.h"
#include "cuda/common/warp_mma.cuh"
#include "cuda/sm120a/block_mma.cuh"
#include "numeric/epilogue.h"

namespace sprat::cuda::blackwell {

constexpr int kGemmThreads = 8 * kWarpThreads, kStages = 4;
constexpr int kSliceBytes = 64;  // Of a row, in a stage: two multiplies.

// Warps divide a CTA's tokens, its channels, and each stage into slices of K.
struct Tile {
  int tokens, channels, warp_tokens, warp_channels;

  SPRAT_INLINE constexpr int slice_warps() const {
    return tokens / warp_tokens * (channels / warp_channels);
  }
  SPRAT_INLINE constexpr int slices() const { return kGemmThreads / kWarpThreads / slice_warps(); }
};

// Small tiles slice K, so that a few tokens of a narrow layer still fill the GPU.
constexpr Tile kTiles[] = {
    {16, 16, 16, 16}, {32, 32, 16, 32}, {64, 64, 32, 32}, {128, 128, 64, 32}};

template <int Element, int Block, int Rows, int Slices>
struct OperandStage {
  static constexpr int kSliceBlocks = kSliceBytes * 8 / bits_of(Element) / Block;
  static constexpr int kWords = ceil_div(kSliceBlocks, 4), kPieces = kSliceBytes / 16;
  uint4 codes[Slices][Rows][kPieces];
  uint32_t scales[Slices][kWords][Rows];

  // The swizzle keeps ldmatrix's eight rows in different banks.
  SPRAT_DEVICE uint4* piece(int slice, int row, int number) {
    return &codes[slice][row][number ^ row / 2 % kPieces];
  }

  // What lies outside the matrix is zeros, with zeros for scales.
  SPRAT_DEVICE void load(const BlockMatrix& shape, const uint8_t* data, int first_row, int step) {
    for_each<Rows * Slices * kPieces>([&](unsigned index) {
      const int row = index / (Slices * kPieces), slice = index / kPieces % Slices;
      const int block = (step * Slices + slice) * kSliceBlocks;
      const bool is_inside = first_row + row < shape.rows && block < shape.blocks;
      const int64_t offset =
          (int64_t{first_row + row} * shape.blocks + block) * (kSliceBytes / kSliceBlocks) +
          index % kPieces * 16;
      copy_async(piece(slice, row, index % kPieces), data + (is_inside ? offset : 0), is_inside);
    });
    for_each<Rows * Slices * kWords>([&](unsigned index) {
      const int row = index % Rows, word = index / Rows % kWords, slice = index / Rows / kWords;
      const int block = ((step * Slices + slice) * kSliceBlocks & -4) + 4 * word;
      const bool is_inside = first_row + row < shape.rows && block < shape.blocks;
      const int64_t offset = shape.scales_offset() + shape.scale_index(first_row + row, block);
      copy_word_async(&scales[slice][word][row], data + (is_inside ? offset : 0), is_inside);
    });
  }

  // From those of the slice's `half` on. Two slices of FP8 share a word.
  SPRAT_DEVICE uint32_t scales_from(int step, int slice, int half, int row) const {
    const int byte = (step * Slices + slice) * kSliceBlocks % 4 + half * kSliceBlocks / 2;
    return scales[slice][kWords == 1 ? 0 : half][row] >> byte % 4 * 8;
  }

 private:
  template <int Count>
  SPRAT_DEVICE static void for_each(auto visit) {
#pragma unroll
    for (int first = 0; first < Count; first += kGemmThreads) {
      if (first + threadIdx.x < Count) visit(first + threadIdx.x);
    }
  }
};

template <int Element, int Block, int TileNumber>
union SharedMemory {
  static constexpr Tile kTile = kTiles[TileNumber];
  struct {
    OperandStage<Element, Block, kTile.tokens, kTile.slices()> x;
    OperandStage<Element, Block, kTile.channels, kTile.slices()> weight;
  } ring[kStages];
  // The padding keeps a fragment's rows in different banks.
  float sums[kTile.slices()][kTile.tokens][kTile.channels + 8];
};

struct Place {
  int token, channel;
};

// Adds the slices in order. A thread takes eight channels of a token.
template <int Slices, int Tokens, int Stride>
SPRAT_DEVICE void write_tile(const Product& product, const float (&sums)[Slices][Tokens][Stride],
                             Place tile) {
  constexpr int kRun = BlockMatrix::kChannelMultiple, kRuns = Stride / kRun - 1;
  const BlockMatrix &x = product.x_shape, &weight = product.weight_shape;
#pragma unroll 1
  for (int index = threadIdx.x; index < Tokens * kRuns; index += kGemmThreads) {
    const Place place{index / kRuns, index % kRuns * kRun};
    const int token = tile.token + place.token, first = tile.channel + place.channel;
    if (token >= x.rows || first >= weight.rows) continue;
    float values[kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      float sum = 0;
#pragma unroll
      for (int slice = 0; slice < Slices; ++slice)
        sum += sums[slice][place.token][place.channel + at];
      const ChannelEpilogue channel{weight.row_scale(product.weight, first + at),
                                    product.bias ? product.bias[first + at] : 0};
      values[at] = channel(sum, x.row_scale(product.x, token));
    }
    activate(product.activation, values);
    const auto pair = [&](int at) {
      return round_pair({values[at], values[at + 1]}, product.y_element);
    };
    static_cast<uint4*>(product.y)[(int64_t{token} * weight.rows + first) / kRun] = {
        pair(0), pair(2), pair(4), pair(6)};
  }
}

template <int Element, int Block, int TileNumber>
__global__ void __launch_bounds__(kGemmThreads)
    block_gemm_kernel(const __grid_constant__ Product product, TileGrid grid) {
  constexpr Tile kTile = kTiles[TileNumber];
  constexpr int kRowFragments = kTile.warp_tokens / 16, kColumnFragments = kTile.warp_channels / 8;
  constexpr int kChannelWarps = kTile.channels / kTile.warp_channels;
  extern __shared__ uint4 room[];
  auto& shared = *reinterpret_cast<SharedMemory<Element, Block, TileNumber>*>(room);
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int slice = warp / kTile.slice_warps();
  const Place tile{grid[blockIdx.x].tokens * kTile.tokens,
                   grid[blockIdx.x].channels * kTile.channels};
  const Place own{warp % kTile.slice_warps() / kChannelWarps * kTile.warp_tokens,
                  warp % kChannelWarps * kTile.warp_channels};
  const int steps =
      ceil_div(product.x_shape.inputs / 8 * bits_of(Element), kSliceBytes * kTile.slices());

  float sums[kRowFragments][kColumnFragments][4] = {};
  // The first steps only load. Each commits, so that the count of pending groups stays fixed.
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int next = step + kStages - 1; next < steps) {
      shared.ring[next % kStages].x.load(product.x_shape, product.x, tile.token, next);
      shared.ring[next % kStages].weight.load(product.weight_shape, product.weight, tile.channel,
                                              next);
    }
    commit_copies();
    if (step < 0) continue;
    auto& [x, weight] = shared.ring[step % kStages];
    uint32_t b[kColumnFragments][4];
#pragma unroll
    for (int column = 0; column < kColumnFragments; ++column)
      load_matrices(b[column], weight.piece(slice, own.channel + 8 * column + lane % 8, lane / 8));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t b_scales[kColumnFragments];
#pragma unroll
      for (int column = 0; column < kColumnFragments; ++column)
        b_scales[column] =
            weight.scales_from(step, slice, half, own.channel + 8 * column + lane / 4);
#pragma unroll
      for (int row = 0; row < kRowFragments; ++row) {
        const int token = own.token + 16 * row;
        uint32_t a[4];
        load_matrices(a, x.piece(slice, token + lane % 16, 2 * half + lane / 16));
        const uint32_t a_scales = x.scales_from(step, slice, half, token + lane / 4 + lane % 2 * 8);
#pragma unroll
        for (int column = 0; column < kColumnFragments; ++column) {
          multiply_blocks<Element, Block>(sums[row][column], a, b[column] + 2 * half, a_scales,
                                          b_scales[column]);
        }
      }
    }
  }

  __syncthreads();
#pragma unroll
  for (int index = 0; index < kRowFragments * kColumnFragments * 2; ++index) {
    const int row = index / 2 / kColumnFragments, column = index / 2 % kColumnFragments;
    const float* pair = sums[row][column] + index % 2 * 2;
    float* to = shared.sums[slice][own.token + 16 * row + index % 2 * 8 + lane / 4];
    *reinterpret_cast<float2*>(to + own.channel + 8 * column + lane % 4 * 2) = {pair[0], pair[1]};
  }
  __syncthreads();
  write_tile(product, shared.sums, tile);
}

}  // namespace sprat::cuda::blackwell
