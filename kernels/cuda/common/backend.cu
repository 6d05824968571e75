#include "cuda/common/backend.h"

#include "cuda/common/launch.cuh"

namespace sprat::cuda {
namespace {

constexpr int kAlignedInputs = 8;
constexpr int kCopyThreads = 256;
// Kernels count tokens, channels and inputs in 32 bits, and round them up to tiles.
constexpr int64_t kLargestDimension = int64_t{1} << 30;

__global__ void copy_to_aligned_rows(const Gemm gemm, uint16_t* to, int stride) {
  const int64_t index = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
  const int64_t token = index / stride, input = index % stride;
  if (token < gemm.m) to[index] = input < gemm.k ? gemm.x[token * gemm.x_stride + input] : 0;
}

}  // namespace

void CommonBackend::check_support(const SpratWeight& weight, int element) {
  require(is_w4a16(weight), "it has no kernel for this format");
  require(element != SPRAT_FP32, "it takes float16 and bfloat16 inputs, not float32");
  require(weight.n <= kLargestDimension && weight.k <= kLargestDimension,
          "it takes at most 2^30 inputs and outputs");
}

int64_t CommonBackend::aligned_input_bytes(const SpratProblem& problem) {
  require(problem.m <= kLargestDimension, "a call takes at most 2^30 tokens");
  const int64_t k = problem.weight.k;
  const bool aligned = reinterpret_cast<uintptr_t>(problem.x) % 16 == 0 && problem.x_stride >= k &&
                       problem.x_stride % kAlignedInputs == 0 && k % kAlignedInputs == 0;
  return aligned ? 0 : round_up(problem.m * round_up(k, kAlignedInputs) * 2, 256);
}

Gemm CommonBackend::prepare(const SpratProblem& problem, void* room, const SpratContext& context) {
  check(cudaSetDevice(context.device));
  Gemm gemm(problem);
  if (aligned_input_bytes(problem) == 0) return gemm;
  const int stride = round_up(gemm.k, kAlignedInputs);
  auto* copy = static_cast<uint16_t*>(room);
  Launch{ceil_div(problem.m * stride, kCopyThreads), kCopyThreads}(
      context.stream, copy_to_aligned_rows, gemm, copy, stride);
  gemm.x = copy;
  gemm.x_stride = stride;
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
