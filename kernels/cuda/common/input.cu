// Copies x for kernels that cannot read it where it is, or that need it quantized to MX.
#include "cuda/common/token_ctas.cuh"

namespace sprat::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes a word.
__global__ void copy_to_aligned_rows(const Gemm gemm, int64_t row_bytes, uint32_t* to, int stride) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = index / stride, first = index % stride * 4;
  if (token >= gemm.m) return;
  uint32_t word = 0;
  for (int byte = 0; byte < at_most(row_bytes - first, 4); ++byte) {
    word |= uint32_t{gemm.x[token * gemm.x_row_bytes + first + byte]} << 8 * byte;
  }
  to[index] = word;
}

// Without block-scaled tensor cores, the quantized values stay in x's type. A thread writes a
// piece.
template <bool Aligned>
__global__ void __launch_bounds__(kThreads) quantize_to_mx(const Gemm gemm, uint4* to, int stride) {
  const unsigned parts = ceil_div(stride, kThreads);
  const int64_t token = blockIdx.x / parts;
  const int at = blockIdx.x % parts * kThreads + threadIdx.x;
  const auto* x = reinterpret_cast<const uint16_t*>(gemm.x + token * gemm.x_row_bytes);
  // A few CTAs of ours are in nobody's way.
  begin_token_cta(gridDim.x <= 4 || gemm.m > kMostTokensOfCrowdingTiles);
  const uint4 piece = at < stride ? load_piece<Aligned>(x, at * kPieceInputs, gemm.k) : uint4{};
  const MxBlock block = block_of_piece(piece, gemm.input_element, gemm.mx_element);
  const auto rounded = [&](uint32_t pair) {
    const float2 before = widen(pair, gemm.input_element);
    const float2 after{block.rounded(before.x), block.rounded(before.y)};
    return gemm.bf16 ? pair_bits(Bf16::round(after)) : pair_bits(Fp16::round(after));
  };
  if (at >= stride) return;
  to[token * stride + at] = {rounded(piece.x), rounded(piece.y), rounded(piece.z),
                             rounded(piece.w)};
}

int64_t row_bytes_of(const Gemm& gemm) { return int64_t{gemm.k} * gemm.input_bytes(); }
int64_t copied_row_bytes(const Gemm& gemm) { return round_up(row_bytes_of(gemm), sizeof(uint4)); }

bool is_aligned(const Gemm& gemm) {
  const auto address = reinterpret_cast<uintptr_t>(gemm.x);
  return (address | gemm.x_row_bytes | row_bytes_of(gemm)) % sizeof(uint4) == 0;
}

}  // namespace

int64_t CommonBackend::input_copy_bytes(const SpratProblem& problem) {
  check_gpu_tokens(problem.m);
  const Gemm gemm(problem);
  const bool readable = is_aligned(gemm) && gemm.x_row_bytes >= row_bytes_of(gemm);
  if (readable && !has_mx_activations(problem.weight)) return 0;
  return round_up(problem.m * copied_row_bytes(gemm), 256);
}

Gemm CommonBackend::prepare(const SpratProblem& problem, void* room, const SpratContext& context) {
  enter_device(context.device);
  Gemm gemm(problem);
  if (input_copy_bytes(problem) == 0) return gemm;
  const int64_t stride = copied_row_bytes(gemm);
  if (has_mx_activations(problem.weight)) {
    const int pieces = stride / sizeof(uint4);
    Launch{problem.m * ceil_div(pieces, kThreads), kThreads, 0,
           /*pdl=*/code_architecture(context.device) >= 90}(
        context.stream, is_aligned(gemm) ? quantize_to_mx<true> : quantize_to_mx<false>, gemm,
        static_cast<uint4*>(room), pieces);
  } else {
    Launch{ceil_div(problem.m * stride / 4, kThreads), kThreads}(
        context.stream, copy_to_aligned_rows, gemm, row_bytes_of(gemm),
        static_cast<uint32_t*>(room), int(stride / 4));
  }
  gemm.x = static_cast<uint8_t*>(room);
  gemm.x_row_bytes = stride;
  return gemm;
}

}  // namespace sprat::cuda
