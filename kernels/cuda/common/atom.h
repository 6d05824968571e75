// An atom is one tensor-core multiply: what its operands are made of, and how many inputs it takes.
#pragma once

#include <type_traits>

#include "numeric/elements.h"

namespace sprat::cuda {

template <int Weight, int Input = Weight, bool IsSparse = false>
struct Atom {
  static constexpr int kWeight = Weight, kInput = Input;
  static constexpr int kInputBytes = is_half(Input) ? 2 : 1;  // As x lies in memory.
  static constexpr bool kSparse = IsSparse;
  static constexpr int kInputs = (IsSparse ? 512 : 256) / bits_of(Input);
  static constexpr int kXRegisters = kInputs * kInputBytes / 16;  // For 8 tokens.

  using Accumulator = std::conditional_t<is_integer(Input), int32_t, float>;
  using Operand = uint32_t[4 + IsSparse];  // A lane's share of 16 channels, then their positions.
  using Sparse = Atom<Weight, Input, true>;
};

}  // namespace sprat::cuda
