// The decoder that each format has here.
#pragma once

#include "abi/formats.h"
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

template <class Isa>
struct TableFloats : DecoderBase<Isa, 4> {
  const float* table;

  SPRAT_INLINE void load_group(const SpratWeight& weight, const auto&) {
    table = value_table(weight.quant.element);
  }

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    return Isa::look_up(table, row.word(0) >> nibble_bit(step, false));
  }
};

// Null for a format that other traits multiply.
template <class Isa, bool Integers, int Number>
constexpr Gemm* gemm_for_format() {
  using enum Scaling;
  constexpr Format kFormat = kFormats[Number];
  constexpr Scaling kScaling = scaling_of(kFormat);
  constexpr int kElement = kFormat.quant.element, kBits = bits_of(kElement);
  constexpr bool kSparse = kFormat.quant.sparse;
  static_assert(kScaling != kUnknown, "the layout has no room for this format's scales");
  if constexpr (Integers != is_integer(token_element(kFormat))) {
    return nullptr;
  } else if constexpr (Integers && kScaling == kTwoLevels) {
    static_assert(kElement == SPRAT_INT4 && !kSparse);
    return gemm<TwoLevelBytes<Isa>>;
  } else if constexpr (Integers) {
    static_assert(is_integer(kElement) && kScaling == kChannels);
    return gemm<Bytes<Isa, kBits>, kSparse>;
  } else if constexpr (is_integer(kElement)) {
    static_assert(kScaling == kHalves);
    return gemm<Differences<Isa, kBits>, kSparse>;
  } else if constexpr (has_value_table(kElement) && Isa::kOperandDepth > 1) {
    return nullptr;  // Its values are not exact in bf16.
  } else if constexpr (has_value_table(kElement)) {
    return gemm<TableFloats<Isa>, kSparse>;
  } else if constexpr (has_fp8_block_activations(kFormat)) {
    static_assert(is_fp8(kElement));
    return gemm<NarrowFloats<Isa, kBits>, kSparse, true>;
  } else if constexpr (kElement == SPRAT_BF16) {
    return gemm<Bf16Floats<Isa>, kSparse>;
  } else if constexpr (kElement == SPRAT_E2M1) {
    return gemm<E2m1Floats<Isa>, kSparse>;
  } else {
    return gemm<NarrowFloats<Isa, kBits>, kSparse>;
  }
}

template <class Isa, bool Integers>
Gemm* gemm_of(int format) {
  return []<int... Numbers>(int number, std::integer_sequence<int, Numbers...>) {
    static constexpr Gemm* kGemms[] = {gemm_for_format<Isa, Integers, Numbers>()...};
    return kGemms[number];
  }(format, std::make_integer_sequence<int, kFormatCount>{});
}

template <class Isa>
constexpr GemmFor* gemm_of_floats = gemm_of<Isa, false>;
template <class Isa>
constexpr GemmFor* gemm_of_integers = gemm_of<Isa, true>;

}  // namespace sprat::cpu
