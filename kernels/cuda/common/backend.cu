#include "cuda/common/backend.h"

#include "cuda/common/launch.cuh"

namespace sprat::cuda {
namespace {

constexpr int kRowAlignment = 16;
constexpr int kCopyThreads = 256;

// A thread writes a word.
__global__ void copy_to_aligned_rows(const Gemm gemm, int64_t row_bytes, uint32_t* to, int stride) {
  const int64_t index = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
  const int64_t token = index / stride, first = index % stride * 4;
  if (token >= gemm.m) return;
  uint32_t word = 0;
  for (int byte = 0; byte < at_most(row_bytes - first, 4); ++byte) {
    word |= uint32_t{gemm.x[token * gemm.x_row_bytes + first + byte]} << 8 * byte;
  }
  to[index] = word;
}

int64_t row_bytes_of(const Gemm& gemm) { return int64_t{gemm.k} * gemm.input_bytes(); }

}  // namespace

void CommonBackend::check_support(const SpratWeight& weight, int element) {
  require(is_known_format(weight), "it has no kernel for this format");
  require(element != SPRAT_FP32, "it takes float16 and bfloat16 inputs, not float32");
  require(weight.n <= kLargestDimension && weight.k <= kLargestDimension,
          "it takes at most 2^30 inputs and outputs");
}

int64_t CommonBackend::aligned_input_bytes(const SpratProblem& problem) {
  require(problem.m <= kLargestDimension, "a call takes at most 2^30 tokens");
  const Gemm gemm(problem);
  const int64_t row_bytes = row_bytes_of(gemm);
  const bool aligned =
      gemm.x_row_bytes >= row_bytes &&
      (reinterpret_cast<uintptr_t>(gemm.x) | gemm.x_row_bytes | row_bytes) % kRowAlignment == 0;
  return aligned ? 0 : round_up(problem.m * round_up(row_bytes, kRowAlignment), 256);
}

Gemm CommonBackend::prepare(const SpratProblem& problem, void* room, const SpratContext& context) {
  check(cudaSetDevice(context.device));
  Gemm gemm(problem);
  if (aligned_input_bytes(problem) == 0) return gemm;
  const int64_t stride = round_up(row_bytes_of(gemm), kRowAlignment);
  Launch{ceil_div(problem.m * stride / 4, kCopyThreads), kCopyThreads}(
      context.stream, copy_to_aligned_rows, gemm, row_bytes_of(gemm), static_cast<uint32_t*>(room),
      int(stride / 4));
  gemm.x = static_cast<uint8_t*>(room);
  gemm.x_row_bytes = stride;
  return gemm;
}

int code_architecture(int device) {
  static PerDevice<int> architectures;
  return architectures.get(device, [device] {
    int previous;
    cudaFuncAttributes attributes;
    check(cudaGetDevice(&previous));
    check(cudaSetDevice(device));
    const cudaError_t status = cudaFuncGetAttributes(&attributes, copy_to_aligned_rows);
    if (previous != device) check(cudaSetDevice(previous));
    check(status);
    return attributes.ptxVersion;
  });
}

}  // namespace sprat::cuda
