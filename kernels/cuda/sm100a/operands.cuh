// The kernels that bring a weight, an input and a bias to the forms that the multiply takes.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/sm100a/matrix.h"
#include "numeric/dequantize.h"

namespace sprat::cuda::sm100a {

constexpr int kThreads = 256;

SPRAT_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread takes a block of one row. Padding is packed as zeros.
template <bool Pack>
__global__ void convert_weight(const SpratWeight weight, const SpratStored stored,
                               uint8_t* packed) {
  const MxMatrix matrix(weight);
  const int64_t row = thread_number() / matrix.blocks;
  const int block = thread_number() % matrix.blocks;
  const auto convert = [&](void* array, int64_t width, int64_t column, uint8_t& packed_byte) {
    convert_value<Pack>(packed_byte, static_cast<uint8_t*>(array), row * width + column,
                        row < weight.n && column < width);
  };
  if (row >= round_up(matrix.rows, MxMatrix::kTileRows)) return;
  convert(stored.scales, group_count(weight, weight.k), block,
          packed[matrix.scales_offset() + matrix.scale_index(row, block)]);
  for (int byte = 0; byte < matrix.block_bytes() && row < matrix.rows; ++byte) {
    convert(stored.codes, stored_row_bytes(weight), matrix.code_offset(0, block) + byte,
            packed[matrix.code_offset(row, block) + byte]);
  }
}

// The eight inputs of a channel from `input`.
SPRAT_DEVICE StoredRow row_at(const SpratWeight& weight, const uint8_t* packed, int64_t channel,
                              int input) {
  const MxMatrix matrix(weight);
  const int bytes = bits_of(matrix.element), first = input / kRowInputs * bytes;
  StoredRow row{};
  for (int byte = 0; byte < bytes; ++byte) {
    row.codes |= uint64_t{packed[matrix.code_offset(channel, 0) + first + byte]} << 8 * byte;
  }
  row.group_scale =
      e8m0_to_float(packed[matrix.scales_offset() + matrix.scale_index(channel, input / kMxBlock)]);
  return row;
}

// In these two, a thread takes eight inputs.

__global__ void dequantize_weight(const SpratWeight weight, const uint8_t* packed,
                                  const FloatMatrix to) {
  const int rows = ceil_div(weight.k, kRowInputs), input = thread_number() % rows * kRowInputs;
  const int64_t channel = thread_number() / rows;
  if (channel < weight.n) to.write(weight, row_at(weight, packed, channel, input), channel, input);
}

__global__ void look_up_ids(const SpratWeight weight, const uint8_t* packed,
                            const SpratLookUp job) {
  const int rows = ceil_div(weight.k, kRowInputs), input = thread_number() % rows * kRowInputs;
  if (thread_number() / rows >= job.count) return;
  const LookedUp id(weight, job, thread_number() / rows);
  id.write(row_at(weight, packed, id.channel(), input), input);
}

// A thread takes a piece. The scales of the rows that pad a tile reach no output, and are left.
template <int Element, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    quantize_input(const SpratProblem problem, uint8_t* to) {
  constexpr int kBlockPieces = kMxBlock / kPieceInputs, kBits = bits_of(Element);
  const MxMatrix matrix(problem.m, problem.weight.k, Element);
  const int pieces = matrix.blocks * kBlockPieces;
  const int64_t token = thread_number() / pieces, k = problem.weight.k;
  const int at = thread_number() % pieces, first = at * kPieceInputs;
  const uint16_t* x = static_cast<const uint16_t*>(problem.x) + token * problem.x_stride;
  const uint4 piece = token < problem.m && first < k ? load_piece<Aligned>(x, first, k) : uint4{};
  const MxBlock block = block_of_piece(piece, problem.element, Element);
  if (token >= problem.m) return;

  using Codes = std::conditional_t<kBits == 4, uint32_t, uint64_t>;
  Codes codes = 0;
#pragma unroll
  for (int pair = 0; pair < kPieceInputs / 2; ++pair) {
    const float2 values = widen(word_of(piece, pair), problem.element);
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

}  // namespace sprat::cuda::sm100a
