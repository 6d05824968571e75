// What the activation quantizers share. In most, a CTA reads its tokens twice, the second
// time from cache: for their scales, and then to quantize them.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/rotation.cuh"
#include "numeric/token_scale.h"

namespace sprat::cuda {

constexpr int kMostThreads = 1024;

// The multiply may start at once, and ask for its weights while its input is quantized.
SPRAT_DEVICE void begin_token_cta() {
  pdl_launch_dependents();
  pdl_wait();
}

// `token` tells apart those of one CTA.
SPRAT_DEVICE uint32_t largest_in_cta(uint32_t value, int token = 0) {
  __shared__ uint32_t of_tokens[2][kMostThreads / kWarpThreads];
  uint32_t* of_warp = of_tokens[token];
  const int lane = threadIdx.x % kWarpThreads;
  value = largest_in_warp(value);
  if (lane == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  return largest_in_warp(lane < blockDim.x / kWarpThreads ? of_warp[lane] : 0);
}

// Zeros beyond the token's end. If the job rotates, the whole warp must call this.
template <bool Aligned>
SPRAT_DEVICE uint4 piece_of_token(const SpratActivations& job, int64_t token, int first) {
  const uint16_t* x = static_cast<const uint16_t*>(job.x) + token * job.x_stride;
  const uint4 piece = first < job.k ? load_piece<Aligned>(x, first, job.k) : uint4{};
  return job.rotation.signs ? rotated(piece, first, job) : piece;
}

// Where whole warps stop.
SPRAT_DEVICE int padded_inputs(int k) { return round_up(k, kWarpThreads * kPieceInputs); }

// As `largest_bits` gives it. The whole CTA must call these.
template <bool Aligned>
SPRAT_DEVICE uint32_t largest_in_token(const uint16_t* x, int k, int element) {
  uint32_t largest = 0;
  const uint32_t stride = blockDim.x * kPieceInputs;
#pragma unroll 1
  for (uint32_t first = threadIdx.x * kPieceInputs; first < k; first += 2 * stride) {
    // Both loads are in flight at once.
    const uint4 piece = load_piece<Aligned>(x, first, k);
    const uint4 next = load_piece<Aligned>(x, first + stride < k ? first + stride : first, k);
    largest = largest_pair(next, largest_pair(piece, largest));
  }
  return largest_in_cta(larger_of_pair(largest, element));
}

template <bool Aligned>
SPRAT_DEVICE uint32_t largest_in_token(const SpratActivations& job, int64_t token) {
  const uint16_t* x = static_cast<const uint16_t*>(job.x) + token * job.x_stride;
  if (!job.rotation.signs) return largest_in_token<Aligned>(x, job.k, job.x_element);
  uint32_t largest = 0;
#pragma unroll 1
  for (int first = threadIdx.x * kPieceInputs; first < padded_inputs(job.k);
       first += blockDim.x * kPieceInputs) {
    largest = largest_pair(piece_of_token<Aligned>(job, token, first), largest);
  }
  return largest_in_cta(larger_of_pair(largest, job.x_element));
}

// Two codes, in the low bytes. Integers leave their range only under a fixed scale.
SPRAT_DEVICE uint32_t encode_pair(float2 values, const TokenScale& token, int element,
                                  bool is_fixed = false) {
  float2 scaled{__fmul_rn(values.x, token.inverse), __fmul_rn(values.y, token.inverse)};
  if (is_integer(element)) {
    if (is_fixed) scaled = {token.scaled(values.x, element), token.scaled(values.y, element)};
    return __byte_perm(float_to_int8(scaled.x), float_to_int8(scaled.y), 0x40);
  }
  if (element == SPRAT_E4M3) return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
  return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E5M2);
}

SPRAT_DEVICE uint32_t join_pairs(uint32_t first, uint32_t second, const TokenScale& token) {
  return token.is_finite() ? __byte_perm(first, second, 0x5410) : 0;
}

SPRAT_DEVICE uint2 encode_piece(uint4 piece, int x_element, const TokenScale& token, int element,
                                bool is_fixed = false) {
  uint32_t pairs[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    pairs[at] = encode_pair(widen(word_of(piece, at), x_element), token, element, is_fixed);
  }
  return {join_pairs(pairs[0], pairs[1], token), join_pairs(pairs[2], pairs[3], token)};
}

// For a GEMM that quantizes its own input.
inline SpratActivations activations_of(const SpratProblem& problem, void* codes, void* scales) {
  return {problem.m,
          problem.weight.k,
          problem.x,
          problem.x_stride,
          problem.element,
          problem.weight.activation.element,
          codes,
          static_cast<float*>(scales),
          problem.fixed_scale,
          problem.rotation};
}

inline bool has_aligned_pieces(const SpratActivations& job) {
  return has_aligned_pieces(job.x, job.x_stride, job.k);
}

// A thread takes `inputs` of a token at once.
inline Launch token_ctas(const SpratActivations& job, int64_t ctas, int inputs,
                         const SpratContext& context) {
  check_gpu_activations(job);
  const int multiprocessors = partition_of(context).device.multiprocessors;
  // Few tokens want the shortest wait, and many want more loads in flight for each thread.
  if (job.m >= 2 * multiprocessors) inputs = 4 * kPieceInputs;
  const int threads = at_most(round_up(ceil_div(job.k, inputs), kWarpThreads), kMostThreads);
  return {ctas, threads, 0, /*pdl=*/code_architecture(context.device) >= 90};
}

}  // namespace sprat::cuda
