// The multiply of product.h, from CUTLASS's collectives.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <stdexcept>

#include "cuda/blackwell/product.h"
#include "numeric/epilogue.h"

namespace sprat::cuda::blackwell {

namespace fusion = cutlass::epilogue::fusion;

// The activation is an argument, since each kernel takes a minute to compile.
template <class Values>
struct ChosenActivation {
  using Arguments = int;
};

template <int Count>
struct ChosenActivation<cutlass::Array<float, Count>> {
  template <class Values>
  CUTLASS_DEVICE Values operator()(Values accumulators, int activation) const {
    float values[Count];
#pragma unroll
    for (int at = 0; at < Count; ++at) values[at] = accumulators[at];
    activate(activation, values);
#pragma unroll
    for (int at = 0; at < Count; ++at) accumulators[at] = values[at];
    return accumulators;
  }
};

template <int Element, int Block, int Output>
class CutlassGemm {
  static constexpr bool kIsFp4 = Element == SPRAT_E2M1;
  using Code = std::conditional_t<kIsFp4, cutlass::float_e2m1_t, cutlass::float_e4m3_t>;
  using Mx = std::conditional_t<kIsFp4, cutlass::mx_float4_t<cutlass::float_e2m1_t>,
                                cutlass::mx_float8_t<cutlass::float_e4m3_t>>;
  using Operand =
      std::conditional_t<Block == kMxBlock, Mx, cutlass::nv_float4_t<cutlass::float_e2m1_t>>;
  using Scale = typename Operand::ScaleFactorType;
  using Y = std::conditional_t<Output == SPRAT_BF16, cutlass::bfloat16_t, cutlass::half_t>;
  using Rows = cutlass::layout::RowMajor;
  using Architecture = cutlass::arch::Sm100;
  using Cores = cutlass::arch::OpClassBlockScaledTensorOp;

  // The plainest choice, as none could be timed: one multiprocessor a tile, 128 bytes of K a stage.
  static constexpr int kCodesIn16Bytes = 128 / bits_of(Element);
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<8 * kCodesIn16Bytes>>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

  // activation(channel scale * (token scale * sum) + bias)
  template <template <class> class Function, class Result, class... Inputs>
  using Node = fusion::Sm90EVT<
      fusion::Sm90Compute<Function, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
      Inputs...>;
  using OfTokens = fusion::Sm90ColBroadcast<0, Tile, float, float,
                                            cute::Stride<cute::_1, cute::_0, cute::_0>, 1>;
  using OfChannels = fusion::Sm90RowBroadcast<0, Tile, float>;
  using Scaled = Node<cutlass::multiplies, float, OfTokens, fusion::Sm90AccFetch>;
  using Fusion =
      Node<ChosenActivation, Y,
           Node<cutlass::homogeneous_multiply_add, float, OfChannels, Scaled, OfChannels>>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
      float, void, Rows, BlockMatrix::kChannelMultiple, Y, Rows, BlockMatrix::kChannelMultiple,
      cutlass::epilogue::collective::EpilogueScheduleAuto, Fusion>::CollectiveOp;
  using Stages =
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture, Cores, Operand, Rows, kCodesIn16Bytes, Operand, cutlass::layout::ColumnMajor,
      kCodesIn16Bytes, float, Tile, Cluster, Stages,
      cutlass::gemm::collective::KernelScheduleAuto>::CollectiveOp;
  using Sizes = cute::Shape<int, int, int, int>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Sizes, Mainloop, Epilogue>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

 public:
  static typename Adapter::Arguments accepted_arguments(const Product& product) {
    using ScaleTiling = typename Mainloop::Sm1xxBlkScaledConfig;
    const int m = product.x_shape.rows, n = product.weight_shape.rows;
    const int k = product.x_shape.inputs;
    const auto rows_of = [](int64_t width) {
      return cute::make_stride(width, cute::_1{}, int64_t{});
    };
    const auto scales_of = [](const uint8_t* data, const BlockMatrix& shape) {
      return reinterpret_cast<const Scale*>(data + shape.scales_offset());
    };
    const auto row_scales_of = [](const uint8_t* data, const BlockMatrix& shape) {
      return shape.has_row_scales ? reinterpret_cast<const float*>(data + shape.row_scales_offset())
                                  : nullptr;
    };

    typename Adapter::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                          Sizes{m, n, k, 1}};
    auto& operands = arguments.mainloop;
    operands.ptr_A = reinterpret_cast<const Code*>(product.x);
    operands.ptr_B = reinterpret_cast<const Code*>(product.weight);
    operands.dA = operands.dB = rows_of(k);
    operands.ptr_SFA = scales_of(product.x, product.x_shape);
    operands.ptr_SFB = scales_of(product.weight, product.weight_shape);
    operands.layout_SFA = ScaleTiling::tile_atom_to_shape_SFA(arguments.problem_shape);
    operands.layout_SFB = ScaleTiling::tile_atom_to_shape_SFB(arguments.problem_shape);
    auto& output = arguments.epilogue;
    output.ptr_D = static_cast<Y*>(product.y);
    output.dC = output.dD = rows_of(n);
    // Each vector is followed by what stands for it if it is null.
    auto& affine = output.thread.op_0;
    affine.op_0 = {row_scales_of(product.weight, product.weight_shape), 1};
    affine.op_1.op_0 = {row_scales_of(product.x, product.x_shape), 1};
    affine.op_2 = {product.bias, 0};
    output.thread.op_1 = product.activation;
    succeed(Adapter::can_implement(arguments));
    if (Adapter::get_workspace_size(arguments) > 0) succeed(cutlass::Status::kErrorWorkspaceNull);
    return arguments;
  }

  static void multiply(const Product& product, const SpratContext& context) {
    succeed(Adapter().run(accepted_arguments(product), nullptr,
                          static_cast<cudaStream_t>(context.stream)));
  }

 private:
  static void succeed(cutlass::Status status) {
    if (status == cutlass::Status::kSuccess) return;
    throw std::runtime_error(std::string("CUTLASS failed: ") + cutlassGetStatusString(status));
  }
};

}  // namespace sprat::cuda::blackwell
