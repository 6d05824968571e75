// Copies x for kernels that cannot read it where it is, or that need it quantized in blocks.
#include "cuda/common/block_activations.cuh"

namespace sprat::cuda {
namespace {

// A thread writes a word.
__global__ void copy_to_aligned_rows(const Gemm gemm, int64_t row_bytes, uint32_t* to, int stride) {
  const int64_t index = int64_t{blockIdx.x} * kInputThreads + threadIdx.x;
  const int64_t token = index / stride, first = index % stride * 4;
  if (token >= gemm.m) return;
  uint32_t word = 0;
  for (int byte = 0; byte < at_most(row_bytes - first, 4); ++byte) {
    word |= uint32_t{gemm.x[token * gemm.x_row_bytes + first + byte]} << 8 * byte;
  }
  to[index] = word;
}

// Rows, and then any scales that quantizing them gives.
struct InputCopy {
  static constexpr int kAlignment = 256;
  int64_t row_bytes, stride, scales, bytes;

  InputCopy(const SpratProblem& problem, TokenTiles tiles) {
    const SpratWeight& weight = problem.weight;
    const int input_bytes = byte_input_element(weight) ? 1 : 2;
    row_bytes = weight.k * input_bytes, stride = round_up(row_bytes, sizeof(uint4));
    scales = round_up(problem.m * stride, kAlignment);
    const int64_t scale_count =
        has_fp8_block_activations(weight)
            ? int64_t{tiles.count} * tiles.tokens * ceil_div(weight.k, kFp8Block)
            : has_nvfp4_activations(weight) * problem.m;
    const auto places = reinterpret_cast<uintptr_t>(problem.x) | problem.x_stride * input_bytes;
    const bool is_readable = (places | row_bytes) % sizeof(uint4) == 0 &&
                             problem.x_stride >= weight.k && !has_block_activations(weight);
    bytes = is_readable ? 0 : scales + round_up(scale_count * sizeof(float), kAlignment);
  }
};

}  // namespace

int64_t CommonBackend::input_copy_bytes(const SpratProblem& problem, TokenTiles tiles) {
  return InputCopy(problem, tiles).bytes;
}

void* CommonBackend::prepare_input(const SpratProblem& problem, TokenTiles tiles, void* workspace,
                                   const SpratContext& context, Gemm& gemm) {
  const InputCopy copy(problem, tiles);
  if (copy.bytes == 0) return workspace;
  auto* room = static_cast<uint8_t*>(workspace);
  const BlockJob job{activations_of(problem, room, room + copy.scales),
                     int(copy.stride / sizeof(uint4)), problem.row_tokens, problem.routing.tokens};
  if (has_mx_activations(problem.weight)) {
    launch_mx_quantizer(job, context);
  } else if (has_nvfp4_activations(problem.weight)) {
    launch_nvfp4_quantizer(job, context);
    gemm.epilogue.token_scales = job.scales;
  } else if (has_fp8_block_activations(problem.weight)) {
    gemm.input_scales = job.scales;
    launch_fp8_block_quantizer(job, gemm, tiles, context);
  } else {
    Launch{ceil_div(problem.m * copy.stride / 4, kInputThreads), kInputThreads}(
        context.stream, copy_to_aligned_rows, gemm, copy.row_bytes,
        static_cast<uint32_t*>(workspace), int(copy.stride / 4));
  }
  gemm.x = room, gemm.x_row_bytes = copy.stride;
  return room + copy.bytes;
}

}  // namespace sprat::cuda
