// What each format is made of here: one of the shared decoders, and an atom.
#pragma once

#include "abi/formats.h"
#include "rocm/architecture.h"
#include "rocm/layout.h"

namespace sprat::rocm {

// To the shared decoders a thread is a vector of one lane, and an operand is a word.
struct OneLane {
  using Words = Vector<uint32_t, 1>;
  using Ints = Vector<int32_t, 1>;
  using Floats = Vector<float, 1>;

  SPRAT_INLINE static Floats widen(Words word, FloatFields fields) {
    return narrow_through_subnormals<Floats, Ints>(word, fields);
  }
};

// Every weight of fewer than 16 bits is exact in both 16-bit types, as its group's scale is left
// for the accumulators.
template <int Half, bool Exact = true>
struct HalfLane : OneLane {
  static constexpr float kInt4InputFactor = 1;

  SPRAT_DEVICE static Words operand(auto value, int step) {
    const float low = value(2 * step)[0], high = value(2 * step + 1)[0];
    if constexpr (Exact) return Words{exact_pair<Half>(low, high)};
    return Words{float_to_half(low, Half) | uint32_t{float_to_half(high, Half)} << 16};
  }

  SPRAT_INLINE static Words int4_zeros(Words zeros) { return zeros; }

  // One instruction converts any byte of a word.
  SPRAT_DEVICE static Words int4_operand(Words words, Words zeros, int step) {
    const uint32_t bytes = words[0] >> step / 2 * 4 & 0x0f0f0f0f;
    return operand(
        [&](int input) { return Floats{float(bytes >> input % 4 * 8 & 255) - float(zeros[0])}; },
        step);
  }
};

struct ByteLane : OneLane {
  SPRAT_INLINE static Words operand(auto bytes_of_quad, int step) { return bytes_of_quad(step); }
};

// The words are the operands.
template <int Bits>
struct Verbatim : DecoderBase<OneLane, Bits> {
  SPRAT_INLINE auto operand(const auto& row, int step) const { return row.word(step); }
};

// NVFP4's groups are shorter than a multiply, so their scales go into the weights. That is exact
// too.
template <int Half>
struct Nvfp4Floats : NarrowFloats<HalfLane<Half>, 4> {
  OneLane::Floats scale;

  SPRAT_INLINE void load_group(const SpratWeight&, const auto& group) {
    this->fields = fields_of(SPRAT_E2M1);
    scale = OneLane::widen(group.scales() << 24, fields_of(SPRAT_E4M3));
  }

  SPRAT_DEVICE auto operand(const auto& row, int step) const {
    return HalfLane<Half>::operand([&](int input) { return this->value(row, input) * scale; },
                                   step);
  }
};

// A byte of codes looks up its pair of values, each rounded to the inputs' type.
template <int Half>
struct TableFloats : DecoderBase<OneLane, 4> {
  SPRAT_DEVICE static uint32_t* table() {
    SPRAT_SHARED uint32_t pairs[kTableValues * kTableValues];
    return pairs;
  }

  // A barrier must follow.
  SPRAT_DEVICE static void fill_table(const SpratWeight& weight) {
    static_assert(kThreads == kTableValues * kTableValues);
    const auto value = [&](int input) {
      return OneLane::Floats{value_table(weight.quant.element)[thread_index() >> 4 * input & 15]};
    };
    table()[thread_index()] = HalfLane<Half, false>::operand(value, 0)[0];
  }

  SPRAT_DEVICE auto operand(const auto& row, int step) const {
    return OneLane::Words{table()[row.word(0)[0] >> 8 * step & 255]};
  }
};

// As E4M3, a byte below 16 is that many 512ths. So a code needs only its size and its sign.
struct Int4AsFp8 : Bytes<ByteLane, 4> {
  static constexpr int kOffset = 0;
  static constexpr float kScaleFactor = 512;

  SPRAT_INLINE auto operand(const auto& row, int step) const {
    const auto codes = quad(row, step), negative = ~codes >> 3 & 0x01010101;
    return (((codes & 0x07070707) ^ negative * 7) + negative) | negative << 7;
  }
};

// What applies a group's scale: the decoder, or the mainloop to the group's accumulators. With
// kFloatBlocks the inputs have a scale for each group too.
enum class Groups { kNone, kInDecoder, kHalfScales, kMxScales, kFloatScales, kFloatBlocks };

template <class DecoderType, class AtomType, Groups TheGroups = Groups::kNone>
struct Kernel {
  using Decoder = DecoderType;
  using Atom = AtomType;
  static constexpr Groups kGroups = TheGroups;
  // Not a variable, which clang would read from memory.
  static constexpr FragmentShape fragment() { return {Decoder::kBits, Atom::kSparse}; }
};

template <int Number, int Half>
auto kernel_for_16_bit_inputs() {
  using enum Scaling;
  constexpr SpratQuant kQuant = kFormats[Number].quant;
  constexpr Scaling kScaling = scaling_of(kFormats[Number]);
  constexpr int kElement = kQuant.element, kBits = bits_of(kElement);
  using Lane = HalfLane<Half>;
  using Rounding = HalfLane<Half, false>;
  using Multiply = Atom<Half, Half, bool(kQuant.sparse)>;
  if constexpr (is_integer(kElement) && kScaling == kHalves) {
    return Kernel<Differences<Lane, kBits>, Multiply, Groups::kHalfScales>{};
  } else if constexpr (kElement == Half && kScaling == kNone) {
    return Kernel<Verbatim<16>, Multiply>{};
  } else if constexpr (kElement == SPRAT_BF16 && kScaling == kNone) {
    return Kernel<Bf16Floats<Rounding>, Multiply>{};
  } else if constexpr (kElement == SPRAT_FP16 && kScaling == kNone) {
    return Kernel<NarrowFloats<Rounding, 16>, Multiply>{};
  } else if constexpr (kElement == SPRAT_E2M1 && kScaling == kNvfp4) {
    return Kernel<Nvfp4Floats<Half>, Multiply, Groups::kInDecoder>{};
  } else if constexpr (has_value_table(kElement) && kScaling == kFloats) {
    return Kernel<TableFloats<Half>, Multiply, Groups::kFloatScales>{};
  } else if constexpr (is_fp8(kElement) && kScaling == kFloats) {
    return Kernel<NarrowFloats<Lane, kBits>, Multiply, Groups::kFloatScales>{};
  } else {
    static_assert(!is_integer(kElement) && kBits <= 8 && (kScaling == kMx || kScaling == kChannels),
                  "no decoder takes this format");
    return Kernel<NarrowFloats<Lane, kBits>, Multiply,
                  kScaling == kMx ? Groups::kMxScales : Groups::kNone>{};
  }
}

template <int Number>
auto kernel_for_quantized_inputs() {
  constexpr Format kFormat = kFormats[Number];
  constexpr Scaling kScaling = scaling_of(kFormat);
  constexpr int kElement = kFormat.quant.element, kInput = kFormat.activation.element;
  using Integers = Atom<SPRAT_INT8, SPRAT_INT8, bool(kFormat.quant.sparse)>;
  if constexpr (is_fp8(kElement) && is_fp8(kInput) && kScaling == Scaling::kChannels) {
    return Kernel<Verbatim<8>, Atom<kElement, kInput, bool(kFormat.quant.sparse)>>{};
  } else if constexpr (is_fp8(kElement) && has_fp8_block_activations(kFormat) &&
                       kScaling == Scaling::kFloats) {
    return Kernel<Verbatim<8>, Atom<kElement, kInput, false>, Groups::kFloatBlocks>{};
  } else if constexpr (kElement == SPRAT_INT4 && is_fp8(kInput) && kScaling == Scaling::kHalves) {
    static_assert(!kFormat.quant.zero_point && !kFormat.quant.sparse);
    return Kernel<Int4AsFp8, Atom<SPRAT_E4M3, kInput, false>, Groups::kHalfScales>{};
  } else if constexpr (kElement == SPRAT_INT4 && kInput == SPRAT_INT8 &&
                       kScaling == Scaling::kTwoLevels) {
    return Kernel<TwoLevelBytes<ByteLane>, Integers, Groups::kInDecoder>{};
  } else {
    static_assert(is_integer(kElement) && is_integer(kInput) && kScaling == Scaling::kChannels,
                  "no decoder takes this format");
    return Kernel<Bytes<ByteLane, bits_of(kElement)>, Integers>{};
  }
}

// Calls `visit` with a value of the weight's Kernel.
void with_kernel(const SpratWeight& weight, int x_element, auto visit) {
  with_format_number(weight, [&]<int Number>(std::integral_constant<int, Number>) {
    if constexpr (byte_input_element(kFormats[Number])) {
      visit(kernel_for_quantized_inputs<Number>());
    } else if (x_element == SPRAT_BF16) {
      visit(kernel_for_16_bit_inputs<Number, SPRAT_BF16>());
    } else {
      visit(kernel_for_16_bit_inputs<Number, SPRAT_FP16>());
    }
  });
}

}  // namespace sprat::rocm
