// The activation quantizer. A thread block reads its token twice, the second time from cache.
#include <cuda_fp8.h>

#include "cuda/common/backend.h"
#include "cuda/common/halves.cuh"
#include "cuda/common/launch.cuh"
#include "numeric/token_scale.h"

namespace sprat::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kPieceInputs = 8;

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

SPRAT_DEVICE uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t of_warp[kMostThreads / kWarpThreads];
  const int lane = threadIdx.x % kWarpThreads;
  value = largest_in_warp(value);
  if (lane == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  return largest_in_warp(lane < blockDim.x / kWarpThreads ? of_warp[lane] : 0);
}

// Four codes from two pairs of activations.
SPRAT_DEVICE uint32_t encode(const SpratRounding& job, uint32_t first, uint32_t second,
                             float inverse) {
  const float2 pairs[] = {widen(first, job.x_element), widen(second, job.x_element)};
  uint32_t halves[2];
#pragma unroll
  for (int at = 0; at < 2; ++at) {
    const float2 scaled{pairs[at].x * inverse, pairs[at].y * inverse};
    if (is_integer(job.code_element)) {
      halves[at] = __byte_perm(float_to_int8(scaled.x), float_to_int8(scaled.y), 0x40);
    } else if (job.code_element == SPRAT_E4M3) {
      halves[at] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
    } else {
      halves[at] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E5M2);
    }
  }
  return __byte_perm(halves[0], halves[1], 0x5410);
}

template <bool Aligned>
__global__ void __launch_bounds__(kMostThreads) round_token(const SpratRounding job) {
  const uint16_t* x = static_cast<const uint16_t*>(job.x) + blockIdx.x * job.x_stride;
  uint8_t* codes = static_cast<uint8_t*>(job.codes) + blockIdx.x * job.k;
  const int k = job.k, start = threadIdx.x * kPieceInputs, stride = blockDim.x * kPieceInputs;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  uint32_t largest = 0;
#pragma unroll 4
  for (int first = start; first < k; first += stride) {
    const uint4 piece = load_piece<Aligned>(x, first, k);
#pragma unroll
    for (int at = 0; at < 4; ++at) largest = __vmaxu2(largest, word_of(piece, at) & 0x7fff7fff);
  }
  largest = largest_in_block(max(largest & 0xffff, largest >> 16));
  const TokenScale token(__float_as_uint(widen(largest, job.x_element).x), job.code_element);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = token.scale;

#pragma unroll 2
  for (int first = start; first < k; first += stride) {
    const uint4 piece = load_piece<Aligned>(x, first, k);
    uint2 bytes{encode(job, piece.x, piece.y, token.inverse),
                encode(job, piece.z, piece.w, token.inverse)};
    if (!token.is_finite()) bytes = {};
    if constexpr (Aligned) {
      *reinterpret_cast<uint2*>(codes + first) = bytes;
    } else {
#pragma unroll
      for (int at = 0; at < kPieceInputs; ++at) {
        if (first + at < k) codes[first + at] = (at < 4 ? bytes.x : bytes.y) >> at % 4 * 8;
      }
    }
  }
}

}  // namespace

void CommonBackend::round_tokens(const SpratRounding& job, const SpratContext& context) {
  require(is_half(job.x_element), "it takes float16 and bfloat16 inputs, not float32");
  require(job.k <= kLargestDimension, "it takes at most 2^30 inputs");
  check(cudaSetDevice(context.device));
  const bool aligned = reinterpret_cast<uintptr_t>(job.x) % 16 == 0 &&
                       job.x_stride % kPieceInputs == 0 && job.k % kPieceInputs == 0;
  // Few tokens want the shortest wait, and many want more loads in flight for each thread.
  const int pieces = job.m < 2 * device_facts(context.device).multiprocessors ? 1 : 4;
  const int threads =
      at_most(round_up(ceil_div(job.k, pieces * kPieceInputs), kWarpThreads), kMostThreads);
  Launch{job.m, threads, 0, /*early=*/code_architecture(context.device) >= 90}(
      context.stream, aligned ? round_token<true> : round_token<false>, job);
}

}  // namespace sprat::cuda
