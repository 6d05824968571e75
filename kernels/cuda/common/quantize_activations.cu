// The activation quantizer.
#include "cuda/common/token_ctas.cuh"

namespace sprat::cuda {
namespace {

template <bool Aligned>
__global__ void __launch_bounds__(kMostThreads) quantize_token(const SpratActivations job) {
  const uint16_t* x = static_cast<const uint16_t*>(job.x) + blockIdx.x * job.x_stride;
  uint8_t* codes = static_cast<uint8_t*>(job.codes) + blockIdx.x * job.k;
  const int k = job.k, start = threadIdx.x * kPieceInputs, stride = blockDim.x * kPieceInputs;
  begin_token_cta(starts_bytes_early(job.m));
  const TokenScale token(largest_in_token<Aligned>(x, k, job.x_element), job.code_element,
                         job.fixed_scale);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = token.scale;

#pragma unroll 2
  for (int first = start; first < k; first += stride) {
    const uint2 bytes =
        encode_piece(load_piece<Aligned>(x, first, k), job.x_element, token, job.code_element);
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

void CommonBackend::quantize_activations(const SpratActivations& job, const SpratContext& context) {
  token_ctas(job, job.m, kPieceInputs, context)(
      context.stream, has_aligned_pieces(job) ? quantize_token<true> : quantize_token<false>, job);
}

}  // namespace sprat::cuda
