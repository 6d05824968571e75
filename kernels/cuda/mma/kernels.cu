// One part of the kernels of the `cuda` back end.
#include "cuda/decoders/table.cuh"
#include "cuda/mma/kernel.cuh"

template <>
void sprat::cuda::launch_part<SPRAT_PART>(int decoder, const Gemm& gemm, const mma::Plan& plan,
                                          void* workspace, const SpratContext& context) {
  with_decoder<SPRAT_PART>(decoder, [&]<class Decoder>(std::type_identity<Decoder>) {
    mma::launch<Decoder>(gemm, plan, workspace, context);
  });
}
