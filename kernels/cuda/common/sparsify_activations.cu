// Sparsifies activations to 2:4 and quantizes them to FP8, straight into the layout of a sparse
// weight.
#include "cuda/common/lane_words.h"
#include "cuda/common/token_ctas.cuh"
#include "numeric/sparsity.h"

namespace sprat::cuda {
namespace {

// A thread takes what one lane has of a chunk: of two tokens, a piece from each half.
constexpr int kLaneInputs = 2 * kPieceInputs;

struct SparsePiece {
  KeptPair first, second;
};

// Padding is zeros. Within the last quad it can be kept, and is multiplied by zeros.
template <bool Aligned>
SPRAT_DEVICE uint4 padded_piece(const SpratActivations& tokens, int token, int input) {
  const uint16_t* x = static_cast<const uint16_t*>(tokens.x) + token * tokens.x_stride;
  return token < tokens.m && input < tokens.k ? load_piece<Aligned>(x, input, tokens.k) : uint4{};
}

SPRAT_DEVICE SparsePiece prune(const SpratSparseActivations& job, uint4 piece) {
  float quads[2][4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const float2 pair = widen(word_of(piece, at), job.activations.x_element);
    quads[at / 2][at % 2 * 2] = pair.x, quads[at / 2][at % 2 * 2 + 1] = pair.y;
  }
  return {{job, quads[0]}, {job, quads[1]}};
}

// As KeptPair has it. Unless negative values compete by value, the largest is always kept, and can
// be found without pruning.
SPRAT_DEVICE uint32_t largest_kept(const SpratSparseActivations& job, uint4 piece) {
  if (!job.by_magnitude && !job.relu2) {
    const auto [first, second] = prune(job, piece);
    return max(first.largest, second.largest);
  }
  uint32_t positives = 0;
#pragma unroll
  for (int at = 0; at < 4; ++at) positives = __vmaxs2(positives, word_of(piece, at));
  const int element = job.activations.x_element;
  const float size = __uint_as_float(larger_of_pair(largest_pair(piece), element));
  const float positive = __uint_as_float(larger_of_pair(positives, element));
  return __float_as_uint(job.relu2 && isfinite(size) ? positive * positive : size);
}

// One CTA for each pair of tokens, those that pad the last panel too.
template <bool Aligned>
__global__ void __launch_bounds__(kMostThreads) sparsify_pair(const SpratSparseActivations job) {
  const Layout layout(activations_as_weight(job.activations));
  const int first_token = 2 * blockIdx.x, element = job.activations.code_element;
  const int lanes = layout.k_tiles * kTileK / kLaneInputs;
  // The piece that goes in operand register `reg`.
  const auto piece = [&](int lane, int reg) {
    const int input =
        lane / 4 * kChunkInputs + reg / 2 * (kChunkInputs / 2) + lane % 4 * kPieceInputs;
    return padded_piece<Aligned>(job.activations, first_token + reg % 2, input);
  };
  begin_token_cta();

  uint32_t largest[2] = {};
  for (int lane = threadIdx.x; lane < lanes; lane += blockDim.x) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      largest[reg % 2] = max(largest[reg % 2], largest_kept(job, piece(lane, reg)));
    }
  }
  const TokenScale scales[] = {{largest_in_cta(largest[0], 0), element},
                               {largest_in_cta(largest[1], 1), element}};
  uint8_t* packed = static_cast<uint8_t*>(job.activations.codes);
  if (threadIdx.x == 0) {
    reinterpret_cast<float2*>(packed + layout.channel_scales_offset())[blockIdx.x] = {
        scales[0].scale, scales[1].scale};
  }

  const int row = first_token % kPanelChannels, first_lane = row % kFragmentChannels / 2 * 4;
  packed += layout.k_tile_offset(first_token / kPanelChannels, 0) +
            row / kFragmentChannels * layout.chunk.fragment_bytes();
  for (int lane = threadIdx.x; lane < lanes; lane += blockDim.x) {
    uint32_t* fragment =
        reinterpret_cast<uint32_t*>(packed + int64_t{lane / 4} * layout.chunk.bytes());
    uint32_t words[4];
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const auto [first, second] = prune(job, piece(lane, reg));
      const TokenScale& scale = scales[reg % 2];
      words[reg] = join_pairs(encode_pair({first.first, first.second}, scale, element),
                              encode_pair({second.first, second.second}, scale, element), scale);
      const BitPlace place = place_of_positions(
          layout.chunk, true, row % kFragmentChannels + reg % 2, reg / 2 * 8 + lane % 4 * 2);
      reinterpret_cast<uint8_t*>(fragment + place.word)[place.bit / 8] =
          first.positions | second.positions << 4;
    }
    reinterpret_cast<uint4*>(fragment)[first_lane + lane % 4] = {words[0], words[1], words[2],
                                                                 words[3]};
  }
}

}  // namespace

void CommonBackend::sparsify_activations(const SpratSparseActivations& job,
                                         const SpratContext& context) {
  const SpratActivations& tokens = job.activations;
  token_ctas(tokens, round_up(tokens.m, kPanelChannels) / 2, kLaneInputs, context)(
      context.stream, has_aligned_pieces(tokens) ? sparsify_pair<true> : sparsify_pair<false>, job);
}

}  // namespace sprat::cuda
