// The activation quantizer.
#include "cuda/common/token_ctas.cuh"

namespace sprat::cuda {
namespace {

// A token of a few thousand inputs is a matter of instructions. So the usual jobs, which are
// aligned and have neither a fixed scale nor a rotation, get kernels that know their elements.
template <bool Aligned, int XElement = SPRAT_NONE, int CodeElement = SPRAT_NONE>
__global__ void __launch_bounds__(kMostThreads) quantize_token(SpratActivations job) {
  if constexpr (XElement != SPRAT_NONE) {
    job.x_element = XElement, job.code_element = CodeElement;
    job.fixed_scale = nullptr, job.rotation = {};
  }
  uint8_t* codes = static_cast<uint8_t*>(job.codes) + blockIdx.x * job.k;
  const int k = job.k, start = threadIdx.x * kPieceInputs, stride = blockDim.x * kPieceInputs;
  begin_token_cta();
  const TokenScale token(largest_in_token<Aligned>(job, blockIdx.x), job.code_element,
                         job.fixed_scale);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = token.scale;

#pragma unroll(XElement == SPRAT_NONE ? 1 : 2)
  for (int first = start; first < padded_inputs(k); first += stride) {
    const uint2 bytes = encode_piece(piece_of_token<Aligned>(job, blockIdx.x, first), job.x_element,
                                     token, job.code_element, job.fixed_scale);
    if constexpr (Aligned) {
      if (first < k) *reinterpret_cast<uint2*>(codes + first) = bytes;
    } else {
#pragma unroll
      for (int at = 0; at < kPieceInputs; ++at) {
        if (first + at < k) codes[first + at] = (at < 4 ? bytes.x : bytes.y) >> at % 4 * 8;
      }
    }
  }
}

template <int XElement>
auto usual_kernel(int code_element) {
  switch (code_element) {
    case SPRAT_INT4:
      return quantize_token<true, XElement, SPRAT_INT4>;
    case SPRAT_INT8:
      return quantize_token<true, XElement, SPRAT_INT8>;
    case SPRAT_E4M3:
      return quantize_token<true, XElement, SPRAT_E4M3>;
    default:
      return quantize_token<true>;
  }
}

auto kernel_for(const SpratActivations& job) {
  if (!has_aligned_pieces(job)) return quantize_token<false>;
  if (job.fixed_scale || job.rotation.signs) return quantize_token<true>;
  return (job.x_element == SPRAT_BF16 ? usual_kernel<SPRAT_BF16>
                                      : usual_kernel<SPRAT_FP16>)(job.code_element);
}

}  // namespace

void CommonBackend::quantize_activations(const SpratActivations& job, const SpratContext& context) {
  token_ctas(job, job.m, kPieceInputs, context)(context.stream, kernel_for(job), job);
}

}  // namespace sprat::cuda
