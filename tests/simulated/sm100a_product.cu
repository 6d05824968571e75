// Takes the place of Blackwell's multiply, so that the rest of `sm100a` can run on other GPUs. It
// gets the very arguments that CUTLASS would, and reads them through CUTLASS's own layouts and
// types.
#include "cuda/common/launch.cuh"
#include "cuda/sm100a/cutlass_gemm.cuh"

namespace sprat::cuda::blackwell {
namespace {

template <class Code>
__device__ float operand(const Code* codes, auto strides, const auto* scales, auto tiling, int row,
                         int input) {
  const int64_t index = row * cute::get<0>(strides) + input * cute::get<1>(strides);
  const Code code = cute::recast_ptr<Code const>(codes)[index];
  return float(code) * float(scales[tiling(row, input, 0)]);
}

template <class Operands, class Output>
__global__ void multiply_one(int m, int n, int k, const Operands in, const Output out) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int token = index / n, channel = index % n;
  if (token >= m) return;
  cutlass::Array<float, 1> sum{};
  for (int input = 0; input < k; ++input) {
    sum[0] += operand(in.ptr_A, in.dA, in.ptr_SFA, in.layout_SFA, token, input) *
              operand(in.ptr_B, in.dB, in.ptr_SFB, in.layout_SFB, channel, input);
  }
  const auto& [channel_scales, scaled, biases, _] = out.thread.op_0;
  const auto of_channel = [&](auto values) {
    return values.ptr_row ? values.ptr_row[channel] : values.null_default;
  };
  sum[0] *= scaled.op_0.ptr_col ? scaled.op_0.ptr_col[token] : scaled.op_0.null_default;
  sum[0] = of_channel(channel_scales) * sum[0] + of_channel(biases);
  sum = ChosenActivation<decltype(sum)>()(sum, out.thread.op_1);
  auto& y = out.ptr_D[token * cute::get<0>(out.dD) + channel * cute::get<1>(out.dD)];
  y = std::remove_reference_t<decltype(y)>(sum[0]);
}

template <int Element, int Block, int Output>
void multiply_plainly(const Product& product, const SpratContext& context) {
  const auto arguments = CutlassGemm<Element, Block, Output>::accepted_arguments(product);
  const auto [m, n, k, batches] = arguments.problem_shape;
  Launch{ceil_div(int64_t{m} * n, 64), 64}(
      context.stream, multiply_one<decltype(arguments.mainloop), decltype(arguments.epilogue)>, m,
      n, k, arguments.mainloop, arguments.epilogue);
}

}  // namespace

std::string probe_product(int device) {
  return "a plain loop, code for " + capability_name(code_architecture(device));
}

void multiply(const Product& product, const SpratContext& context) {
  with_types(product, [&]<int Element, int Block, int Output> {
    multiply_plainly<Element, Block, Output>(product, context);
  });
}

}  // namespace sprat::cuda::blackwell
