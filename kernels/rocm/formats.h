// What each format is made of here: one of the shared decoders, and an atom.
#pragma once

#include "abi/table.h"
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
// for the sums.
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

// What applies a group's scale: the decoder, or the mainloop to the group's sums.
enum class Groups { kNone, kInDecoder, kHalfScales, kMxScales };

template <class DecoderType, class AtomType, Groups TheGroups = Groups::kNone>
struct Format {
  using Decoder = DecoderType;
  using Atom = AtomType;
  static constexpr Groups kGroups = TheGroups;
  // Not a variable, which clang would read from memory.
  static constexpr FragmentShape fragment() { return {Decoder::kBits, Atom::kSparse}; }
};

// The functions below call `visit` with a value of the weight's Format, or throw if it has none.

template <int Half, bool Sparse>
void with_half_format(int element, Scaling scaling, auto visit) {
  using enum Groups;
  using enum Scaling;
  using Lane = HalfLane<Half>;
  using Multiply = Atom<Half, Half, Sparse>;
  if (element == SPRAT_INT4 && scaling == kHalves)
    return visit(Format<Differences<Lane, 4>, Multiply, kHalfScales>{});
  if (element == SPRAT_INT8 && scaling == kHalves)
    return visit(Format<Differences<Lane, 8>, Multiply, kHalfScales>{});
  if constexpr (Sparse) {
    using Rounding = HalfLane<Half, false>;
    using OtherHalf =
        std::conditional_t<Half == SPRAT_FP16, Bf16Floats<Rounding>, NarrowFloats<Rounding, 16>>;
    if (element == Half && scaling == kNoGroups) return visit(Format<Verbatim<16>, Multiply>{});
    if (is_half(element) && scaling == kNoGroups) return visit(Format<OtherHalf, Multiply>{});
  } else {
    if (element == SPRAT_E2M1 && scaling == kNvfp4)
      return visit(Format<Nvfp4Floats<Half>, Multiply, kInDecoder>{});
    if (element == SPRAT_E2M1 && scaling == kMx)
      return visit(Format<NarrowFloats<Lane, 4>, Multiply, kMxScales>{});
    if (element == SPRAT_E4M3 && scaling == kMx)
      return visit(Format<NarrowFloats<Lane, 8>, Multiply, kMxScales>{});
    if (bits_of(element) == 5 && scaling == kNoGroups)
      return visit(Format<NarrowFloats<Lane, 5>, Multiply>{});
    if (bits_of(element) == 6 && scaling == kNoGroups)
      return visit(Format<NarrowFloats<Lane, 6>, Multiply>{});
  }
  require(false, kNoKernel);
}

template <int Weight, bool Sparse>
void with_fp8_format(int input, auto visit) {
  if (input == SPRAT_E4M3) return visit(Format<Verbatim<8>, Atom<Weight, SPRAT_E4M3, Sparse>>{});
  if (input == SPRAT_E5M2) return visit(Format<Verbatim<8>, Atom<Weight, SPRAT_E5M2, Sparse>>{});
  require(false, kNoKernel);
}

template <bool Sparse>
void with_format(const SpratWeight& weight, int x_element, auto visit) {
  using enum Scaling;
  using Integers = Atom<SPRAT_INT8, SPRAT_INT8, Sparse>;
  const Scaling scaling = scaling_of(weight);
  const int element = weight.element, input = weight.input_element;
  if (input == SPRAT_NONE) {
    if (x_element == SPRAT_BF16)
      return with_half_format<SPRAT_BF16, Sparse>(element, scaling, visit);
    return with_half_format<SPRAT_FP16, Sparse>(element, scaling, visit);
  }
  if (element == SPRAT_E4M3 && scaling == kNoGroups)
    return with_fp8_format<SPRAT_E4M3, Sparse>(input, visit);
  if (element == SPRAT_E5M2 && scaling == kNoGroups)
    return with_fp8_format<SPRAT_E5M2, Sparse>(input, visit);
  if (element == SPRAT_INT8 && scaling == kNoGroups && input == SPRAT_INT8)
    return visit(Format<Bytes<ByteLane, 8>, Integers>{});
  if constexpr (!Sparse) {
    if (element == SPRAT_INT4 && scaling == kNoGroups && is_integer(input))
      return visit(Format<Bytes<ByteLane, 4>, Integers>{});
    if (element == SPRAT_INT4 && scaling == kTwoLevels && input == SPRAT_INT8)
      return visit(Format<TwoLevelBytes<ByteLane>, Integers, Groups::kInDecoder>{});
  }
  require(false, kNoKernel);
}

void with_format(const SpratWeight& weight, int x_element, auto visit) {
  if (weight.sparse) return with_format<true>(weight, x_element, visit);
  with_format<false>(weight, x_element, visit);
}

}  // namespace sprat::rocm
