// One part of the kernels of the `sm90a` back end.
#include "cuda/decoders/table.cuh"
#include "cuda/sm90a/kernel.cuh"

template <>
void sprat::cuda::launch_part<SPRAT_PART>(int decoder, const Gemm& gemm, const sm90a::Plan& plan,
                                          void* workspace, const SpratContext& context) {
  with_decoder<SPRAT_PART>(decoder, [&]<class Decoder>(std::type_identity<Decoder>) {
    sm90a::launch<Decoder>(gemm, plan, workspace, context);
  });
}
