// What the activation quantizers share. In both, a thread block reads its tokens twice, the second
// time from cache: for their scales, and then to round them.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common/backend.h"
#include "cuda/common/halves.cuh"
#include "cuda/common/launch.cuh"
#include "numeric/token_scale.h"

namespace sprat::cuda {

constexpr int kMostThreads = 1024;
constexpr int kPieceInputs = 8;

// The multiply's blocks avoid multiprocessors that hold ours, and pile up on the rest for the whole
// of their run. So it starts early only if ours are on hardly any, or on all.
SPRAT_DEVICE void begin_token_block() {
  uint32_t multiprocessors;
  asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
  if (gridDim.x <= 4 || gridDim.x >= multiprocessors) let_next_kernel_start();
  wait_for_earlier_kernels();
}

// Past the end of the token, a piece is zeros.
template <bool Aligned>
SPRAT_DEVICE uint4 load_piece(const uint16_t* x, int64_t first, int64_t k) {
  if constexpr (Aligned) return *reinterpret_cast<const uint4*>(x + first);
  uint32_t pairs[kPieceInputs / 2] = {};
#pragma unroll
  for (int at = 0; at < kPieceInputs; ++at) {
    if (first + at < k) pairs[at / 2] |= uint32_t{x[first + at]} << at % 2 * 16;
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

SPRAT_DEVICE float2 widen(uint32_t pair, int element) {
  return element == SPRAT_BF16 ? Bf16::widen(as_pair<Bf16>(pair))
                               : Fp16::widen(as_pair<Fp16>(pair));
}

SPRAT_DEVICE uint32_t largest_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int reach = 1; reach < kWarpThreads; reach *= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, reach));
  }
  return value;
#endif
}

// `token` tells apart those of one block.
SPRAT_DEVICE uint32_t largest_in_block(uint32_t value, int token = 0) {
  __shared__ uint32_t of_tokens[2][kMostThreads / kWarpThreads];
  uint32_t* of_warp = of_tokens[token];
  const int lane = threadIdx.x % kWarpThreads;
  value = largest_in_warp(value);
  if (lane == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  return largest_in_warp(lane < blockDim.x / kWarpThreads ? of_warp[lane] : 0);
}

// Two codes, in the low bytes.
SPRAT_DEVICE uint32_t encode_pair(float2 values, const TokenScale& token, int element) {
  const float2 scaled{values.x * token.inverse, values.y * token.inverse};
  if (is_integer(element))
    return __byte_perm(float_to_int8(scaled.x), float_to_int8(scaled.y), 0x40);
  if (element == SPRAT_E4M3) return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
  return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E5M2);
}

SPRAT_DEVICE uint32_t join_pairs(uint32_t first, uint32_t second, const TokenScale& token) {
  return token.is_finite() ? __byte_perm(first, second, 0x5410) : 0;
}

inline bool has_aligned_pieces(const SpratRounding& job) {
  return reinterpret_cast<uintptr_t>(job.x) % 16 == 0 && job.x_stride % kPieceInputs == 0 &&
         job.k % kPieceInputs == 0;
}

// A thread takes `inputs` of a token at once.
inline Launch token_blocks(const SpratRounding& job, int64_t blocks, int inputs,
                           const SpratContext& context) {
  require(is_half(job.x_element), "it takes float16 and bfloat16 inputs, not float32");
  require(job.k <= CommonBackend::kLargestDimension, "it takes at most 2^30 inputs");
  check(cudaSetDevice(context.device));
  // Few tokens want the shortest wait, and many want more loads in flight for each thread.
  if (job.m >= 2 * device_facts(context.device).multiprocessors) inputs = 4 * kPieceInputs;
  const int threads = at_most(round_up(ceil_div(job.k, inputs), kWarpThreads), kMostThreads);
  return {blocks, threads, 0, /*early=*/code_architecture(context.device) >= 90};
}

}  // namespace sprat::cuda
