// The kernels that bring a weight, an input and a bias to the forms that the multiply takes.
#pragma once

#include "cuda/blackwell/matrix.h"
#include "cuda/common/token_ctas.cuh"
#include "numeric/dequantize.h"
#include "numeric/nvfp4.h"

namespace sprat::cuda::blackwell {

constexpr int kThreads = 256;

SPRAT_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread takes a block of one row. Padding is packed as zeros.
template <bool Pack>
__global__ void convert_weight(const SpratWeight weight, const SpratStored stored,
                               uint8_t* packed) {
  const BlockMatrix matrix(weight);
  const int64_t row = thread_number() / matrix.blocks;
  const int block = thread_number() % matrix.blocks;
  const auto convert = [&](void* array, int64_t width, int64_t column, uint8_t& packed_byte) {
    convert_value<Pack>(packed_byte, static_cast<uint8_t*>(array), row * width + column,
                        row < weight.n && column < width);
  };
  if (row >= round_up(matrix.rows, BlockMatrix::kTileRows)) return;
  convert(stored.scales, group_count(weight, weight.k), block,
          packed[matrix.scales_offset() + matrix.scale_index(row, block)]);
  for (int byte = 0; byte < matrix.block_bytes() && row < matrix.rows; ++byte) {
    convert(stored.codes, stored_row_bytes(weight), matrix.code_offset(0, block) + byte,
            packed[matrix.code_offset(row, block) + byte]);
  }
  if (matrix.has_row_scales && block == 0 && row < matrix.rows)
    convert_channel_scale<Pack>(weight, stored, row, packed + matrix.row_scales_offset());
}

// The eight inputs of a channel from `input`.
SPRAT_DEVICE StoredRow row_at(const SpratWeight& weight, const uint8_t* packed, int64_t channel,
                              int input) {
  const BlockMatrix matrix(weight);
  const int bytes = bits_of(matrix.element), first = input / kRowInputs * bytes;
  StoredRow row{};
  for (int byte = 0; byte < bytes; ++byte) {
    row.codes |= uint64_t{packed[matrix.code_offset(channel, 0) + first + byte]} << 8 * byte;
  }
  row.group_scale = load_scale(packed + matrix.scales_offset(), weight.quant.group_scale.element,
                               matrix.scale_index(channel, input / matrix.block_inputs));
  row.channel_scale = matrix.row_scale(packed, channel);
  return row;
}

// In these two, a thread takes eight inputs.

__global__ void dequantize_slab(const SpratWeight weight, const uint8_t* packed,
                                const SpratSlab slab) {
  const int rows = ceil_div(slab.inputs, kRowInputs);
  if (thread_number() / rows >= slab.channels) return;
  const int input = slab.first_input + thread_number() % rows * kRowInputs;
  const int64_t channel = slab.first_channel + thread_number() / rows;
  write_row(slab, weight.quant, row_at(weight, packed, channel, input), channel, input);
}

__global__ void look_up_ids(const SpratWeight weight, const uint8_t* packed,
                            const SpratLookUp job) {
  const int rows = ceil_div(weight.k, kRowInputs), input = thread_number() % rows * kRowInputs;
  if (thread_number() / rows >= job.count) return;
  const LookedUp id(weight, job, thread_number() / rows);
  id.write(row_at(weight, packed, id.channel(), input), input);
}

// For NVFP4. A CTA takes a token.
template <bool Aligned>
__global__ void __launch_bounds__(kThreads) scale_tokens(const SpratActivations job) {
  const uint32_t largest = largest_in_token<Aligned>(job, blockIdx.x);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = nvfp4_token_scale(largest, job.fixed_scale).scale;
}

// A thread takes a piece. The scales of the rows that pad a tile reach no output, and are left.
template <int Element, int Block, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    quantize_input(const SpratActivations job, const BlockMatrix matrix) {
  constexpr int kBlockPieces = Block / kPieceInputs, kBits = bits_of(Element);
  const int pieces = matrix.blocks * kBlockPieces, at = thread_number() % pieces;
  const int64_t token = thread_number() / pieces;
  const uint4 piece = piece_of_token<Aligned>(job, at_most(token, job.m - 1), at * kPieceInputs);
  const uint32_t largest = largest_in_lanes<kBlockPieces>(piece, job.x_element);
  if (token >= job.m) return;
  auto* to = static_cast<uint8_t*>(job.codes);
  const auto block = [&] {
    if constexpr (Block == kMxBlock) {
      return MxBlock(largest, Element);
    } else {
      return Nvfp4Block(largest, TokenScale(job.scales[token]));
    }
  }();

  using Codes = std::conditional_t<kBits == 4, uint32_t, uint64_t>;
  Codes codes = 0;
#pragma unroll
  for (int pair = 0; pair < kPieceInputs / 2; ++pair) {
    const float2 values = widen(word_of(piece, pair), job.x_element);
    codes |= Codes{block.code(values.x) | block.code(values.y) << kBits} << 2 * kBits * pair;
  }
  reinterpret_cast<Codes*>(to)[thread_number()] = codes;
  if (at % kBlockPieces != 0) return;
  to[matrix.scales_offset() + matrix.scale_index(token, at / kBlockPieces)] = block.scale_byte();
}

__global__ void widen_bias(const SpratProblem problem, float* to, int padded_channels) {
  const SpratEpilogue& epilogue = problem.epilogue;
  const int64_t at = thread_number();
  if (at >= padded_channels) return;
  to[at] = at < problem.weight.n ? load_float(epilogue.bias, epilogue.bias_element, at) : 0;
}

}  // namespace sprat::cuda::blackwell
