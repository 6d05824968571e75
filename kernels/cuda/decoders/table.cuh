// The decoders that each CUDA back end has kernels for.
#pragma once

#include <tuple>

#include "abi/limits.h"
#include "cuda/decoders/blocks.cuh"
#include "cuda/decoders/bytes.cuh"
#include "cuda/decoders/floats.cuh"
#include "cuda/decoders/integers.cuh"
#include "cuda/decoders/sparse.cuh"

namespace sprat::cuda {

// A problem goes to the first that takes it.
using Decoders = std::tuple<
    // clang-format off
    SymmetricDecoder<4>, IntegerDecoder<Bf16, 4>, IntegerDecoder<Fp16, 4>,
    SymmetricDecoder<8>, IntegerDecoder<Bf16, 8>, IntegerDecoder<Fp16, 8>,
    FloatDecoder<Bf16, SPRAT_E3M2>, FloatDecoder<Fp16, SPRAT_E3M2>,
    FloatDecoder<Bf16, SPRAT_E2M3>, FloatDecoder<Fp16, SPRAT_E2M3>,
    FloatDecoder<Bf16, SPRAT_E2M2>, FloatDecoder<Fp16, SPRAT_E2M2>,
    FloatDecoder<Bf16, SPRAT_E3M1>, FloatDecoder<Fp16, SPRAT_E3M1>,
    BlockDecoder<Bf16, SPRAT_E4M3, SPRAT_E8M0>, BlockDecoder<Fp16, SPRAT_E4M3, SPRAT_E8M0>,
    BlockDecoder<Bf16, SPRAT_E2M1, SPRAT_E8M0>, BlockDecoder<Fp16, SPRAT_E2M1, SPRAT_E8M0>,
    BlockDecoder<Bf16, SPRAT_E2M1, SPRAT_E4M3>, BlockDecoder<Fp16, SPRAT_E2M1, SPRAT_E4M3>,
    TwoLevelInt4, WidenedInt4<SPRAT_INT8>, WidenedInt4<SPRAT_INT4>, Verbatim<SPRAT_INT8>,
    Verbatim<SPRAT_E4M3, SPRAT_E4M3>, Verbatim<SPRAT_E4M3, SPRAT_E5M2>,
    Verbatim<SPRAT_E5M2, SPRAT_E4M3>, Verbatim<SPRAT_E5M2, SPRAT_E5M2>,
    Sparse<SymmetricDecoder<4>>, Sparse<IntegerDecoder<Bf16, 4>>, Sparse<IntegerDecoder<Fp16, 4>>,
    Sparse<IntegerDecoder<Bf16, 8>>, Sparse<IntegerDecoder<Fp16, 8>>,
    Sparse<Halves<Bf16, Bf16>>, Sparse<Halves<Bf16, Fp16>>,
    Sparse<Halves<Fp16, Bf16>>, Sparse<Halves<Fp16, Fp16>>, Sparse<Verbatim<SPRAT_INT8>>,
    Sparse<Verbatim<SPRAT_E4M3, SPRAT_E4M3>>, Sparse<Verbatim<SPRAT_E4M3, SPRAT_E5M2>>,
    Sparse<Verbatim<SPRAT_E5M2, SPRAT_E4M3>>, Sparse<Verbatim<SPRAT_E5M2, SPRAT_E5M2>>
    // clang-format on
    >;

// Kernels are compiled in parts, side by side: a back end's kernels.cu defines this, once for each
// SPRAT_PART, for every SPRAT_PARTS-th decoder.
template <int Part, class Plan>
void launch_part(int decoder, const Gemm& gemm, const Plan& plan, void* workspace,
                 const SpratContext& context);

// Calls `visit` with the type of this decoder, which must be one of this part's.
template <int Part, class Visit>
void with_decoder(int decoder, Visit visit) {
  if constexpr (Part < std::tuple_size_v<Decoders>) {
    if (decoder != Part) return with_decoder<Part + SPRAT_PARTS>(decoder, visit);
    visit(std::type_identity<std::tuple_element_t<Part, Decoders>>{});
  }
}

template <class Decoder>
bool takes(const Gemm& gemm) {
  return Decoder::Atom::kSparse == gemm.sparse && Decoder::kScaling == gemm.scaling &&
         Decoder::takes(gemm);
}

template <class... Each>
bool any_takes(const Gemm& gemm, const std::tuple<Each...>*) {
  return (takes<Each>(gemm) || ...);
}

inline void check_decodable(const SpratWeight& weight, int element) {
  check_gpu_limits(weight, element);
  // A Gemm cannot describe these.
  require(scaling_of(weight) != Scaling::kUnknown && !is_half(weight.input_element), kNoKernel);
  SpratProblem problem{};
  problem.weight = weight, problem.element = element;
  require(any_takes(Gemm(problem), static_cast<Decoders*>(nullptr)), kNoKernel);
}

template <class Plan, int Decoder = 0>
void launch_decoder(const Gemm& gemm, const Plan& plan, void* workspace,
                    const SpratContext& context) {
  if constexpr (Decoder == std::tuple_size_v<Decoders>) {
    require(false, kNoKernel);
  } else if (takes<std::tuple_element_t<Decoder, Decoders>>(gemm)) {
    launch_part<Decoder % SPRAT_PARTS>(Decoder, gemm, plan, workspace, context);
  } else {
    launch_decoder<Plan, Decoder + 1>(gemm, plan, workspace, context);
  }
}

}  // namespace sprat::cuda
