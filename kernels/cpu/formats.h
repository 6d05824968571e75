// The decoder that each format has here.
#pragma once

#include "cpu/gemm.h"
#include "cpu/paths.h"

namespace sprat::cpu {

// Each set of traits looks these up in its own way.
template <class Isa>
struct E2m1Floats : DecoderBase<Isa, 4> {
  static constexpr float kInputFactor = Isa::kE2m1InputFactor;

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Isa::e2m1_operand(row.word(0), step);
  }
};

template <class Isa, bool Sparse>
Gemm* float_gemm(int element, Scaling scaling, int input) {
  using enum Scaling;
  if (is_fp8(element) && scaling == kNoGroups && is_fp8(input))
    return gemm<NarrowFloats<Isa, 8>, Sparse>;
  if (input != SPRAT_NONE) return nullptr;
  if (element == SPRAT_INT4 && scaling == kHalves) return gemm<Differences<Isa, 4>, Sparse>;
  if (element == SPRAT_INT8 && scaling == kHalves) return gemm<Differences<Isa, 8>, Sparse>;
  if constexpr (Sparse) {
    if (element == SPRAT_BF16 && scaling == kNoGroups) return gemm<Bf16Floats<Isa>, true>;
    if (element == SPRAT_FP16 && scaling == kNoGroups) return gemm<NarrowFloats<Isa, 16>, true>;
  } else {
    if (element == SPRAT_E2M1 && (scaling == kMx || scaling == kNvfp4))
      return gemm<E2m1Floats<Isa>>;
    if (element == SPRAT_E4M3 && scaling == kMx) return gemm<NarrowFloats<Isa, 8>>;
    if (bits_of(element) == 5 && scaling == kNoGroups) return gemm<NarrowFloats<Isa, 5>>;
    if (bits_of(element) == 6 && scaling == kNoGroups) return gemm<NarrowFloats<Isa, 6>>;
  }
  return nullptr;
}

template <class Isa>
Gemm* gemm_of_floats(const SpratWeight& weight) {
  const auto choose = weight.sparse ? float_gemm<Isa, true> : float_gemm<Isa, false>;
  return choose(weight.element, scaling_of(weight), weight.input_element);
}

template <class Isa>
Gemm* gemm_of_integers(const SpratWeight& weight) {
  using enum Scaling;
  const Scaling scaling = scaling_of(weight);
  const int element = weight.element, input = weight.input_element;
  if (element == SPRAT_INT8 && scaling == kNoGroups && input == SPRAT_INT8)
    return weight.sparse ? gemm<Bytes<Isa, 8>, true> : gemm<Bytes<Isa, 8>>;
  if (weight.sparse) return nullptr;
  if (element == SPRAT_INT4 && scaling == kNoGroups) return gemm<Bytes<Isa, 4>>;
  if (element == SPRAT_INT4 && scaling == kTwoLevels && input == SPRAT_INT8)
    return gemm<TwoLevelBytes<Isa>>;
  return nullptr;
}

}  // namespace sprat::cpu
