// The decoder of each format that is listed for this CUDA back end.
#pragma once

#include <array>
#include <tuple>

#include "abi/formats.h"
#include "cuda/decoders/blocks.cuh"
#include "cuda/decoders/bytes.cuh"
#include "cuda/decoders/floats.cuh"
#include "cuda/decoders/integers.cuh"
#include "cuda/decoders/sparse.cuh"
#include "cuda/decoders/value_tables.cuh"

namespace sprat::cuda {

template <int Number, class Half>
auto dense_decoder_for() {
  constexpr SpratQuant kQuant = kFormats[Number].quant;
  constexpr Scaling kScaling = scaling_of(kFormats[Number]);
  constexpr int kElement = kQuant.element, kBits = bits_of(kElement);
  constexpr int kInput = byte_input_element(kFormats[Number]);
  if constexpr (kInput == SPRAT_INT8 && kElement == SPRAT_INT4 && kScaling == Scaling::kTwoLevels) {
    return TwoLevelInt4{};
  } else if constexpr (is_integer(kInput) && kElement == SPRAT_INT4) {
    static_assert(kScaling == Scaling::kChannels, "no decoder takes this format");
    return WidenedInt4<kInput>{};
  } else if constexpr (is_fp8(kInput) && kElement == SPRAT_INT4) {
    static_assert(kScaling == Scaling::kHalves && !kQuant.zero_point,
                  "no decoder takes this format");
    return Int4AsFp8<kInput>{};
  } else if constexpr (kInput == kElement && kScaling == Scaling::kFloats) {
    static_assert(has_fp8_block_activations(kFormats[Number]), "no decoder takes this format");
    return Fp8Blocks<kElement>{};
  } else if constexpr (kInput != SPRAT_NONE) {
    static_assert(
        kScaling == Scaling::kChannels && kBits == 8 && is_fp8(kElement) == is_fp8(kInput),
        "no decoder takes this format");
    return Verbatim<kElement, kInput>{};
  } else if constexpr (is_integer(kElement)) {
    static_assert(kScaling == Scaling::kHalves, "no decoder takes this format");
    constexpr bool kIsSymmetric =
        Half::kIsBf16 && !kQuant.zero_point && !(kQuant.sparse && kBits == 8);
    return std::conditional_t<kIsSymmetric, SymmetricDecoder<kBits>, IntegerDecoder<Half, kBits>>{};
  } else if constexpr (is_half(kElement)) {
    static_assert(kScaling == Scaling::kNone && kQuant.sparse, "no decoder takes this format");
    return Halves<std::conditional_t<kElement == SPRAT_BF16, Bf16, Fp16>, Half>{};
  } else if constexpr (has_value_table(kElement)) {
    static_assert(kScaling == Scaling::kFloats, "no decoder takes this format");
    return TableDecoder<Half>{};
  } else if constexpr (kScaling == Scaling::kFloats) {
    return GroupedFloatDecoder<Half, kElement>{};
  } else if constexpr (kScaling == Scaling::kMx || kScaling == Scaling::kNvfp4) {
    return BlockDecoder<Half, kElement, kQuant.group_scale.element>{};
  } else {
    static_assert(kScaling == Scaling::kChannels, "no decoder takes this format");
    return FloatDecoder<Half, kElement>{};
  }
}

// A case is a format and a 16-bit type of x or y: twice the format's number, and one more for bf16.
template <int Case>
struct DecoderOfCase {
  using Dense = decltype(dense_decoder_for<Case / 2, std::conditional_t<Case % 2, Bf16, Fp16>>());
  using type = std::conditional_t<bool(kFormats[Case / 2].quant.sparse), Sparse<Dense>, Dense>;
};

// Each decoder once, however many cases it serves.
template <class... Each>
struct DecoderList {
  using Tuple = std::tuple<Each...>;

  template <class Next>
  auto operator+(std::type_identity<Next>) const {
    return std::conditional_t<(std::is_same_v<Next, Each> || ...), DecoderList,
                              DecoderList<Each..., Next>>{};
  }

  template <class Wanted>
  static constexpr int number_of() {
    constexpr bool kIsWanted[] = {std::is_same_v<Wanted, Each>...};
    int number = 0;
    while (!kIsWanted[number]) ++number;
    return number;
  }
};

template <class Cases>
struct DecoderTable;

template <int... Cases>
struct DecoderTable<std::integer_sequence<int, Cases...>> {
  using List =
      decltype((DecoderList<>{} + ... + std::type_identity<typename DecoderOfCase<Cases>::type>{}));
  static constexpr int kNumbers[] = {
      List::template number_of<typename DecoderOfCase<Cases>::type>()...};
};

using Table = DecoderTable<std::make_integer_sequence<int, 2 * kFormatCount>>;
using Decoders = Table::List::Tuple;

inline int decoder_number(const SpratWeight& weight, bool is_bf16) {
  return Table::kNumbers[2 * format_number(weight) + is_bf16];
}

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

template <class Plan, int... Parts>
void launch_in_part(std::integer_sequence<int, Parts...>, int decoder, const Gemm& gemm,
                    const Plan& plan, void* workspace, const SpratContext& context) {
  constexpr std::array kLaunchers{launch_part<Parts, Plan>...};
  kLaunchers[decoder % SPRAT_PARTS](decoder, gemm, plan, workspace, context);
}

template <class Plan>
void launch_decoder(const SpratWeight& weight, const Gemm& gemm, const Plan& plan, void* workspace,
                    const SpratContext& context) {
  launch_in_part(std::make_integer_sequence<int, SPRAT_PARTS>{}, decoder_number(weight, gemm.bf16),
                 gemm, plan, workspace, context);
}

}  // namespace sprat::cuda
