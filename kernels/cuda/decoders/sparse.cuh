// 2:4 sparsity. The kept weights lie as a dense chunk's first half would, so decoders are shared.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

template <class Dense>
struct Sparse : Dense {
  using Atom = typename Dense::Atom::Sparse;
  static constexpr int kWords = Dense::kWords / 2 + 1;  // The last holds the positions.
  using LaneWords = uint32_t[kWords];
};

template <class Dense>
struct ForFewTokens<Sparse<Dense>>
    : std::type_identity<Sparse<typename ForFewTokens<Dense>::type>> {};

// 16-bit weights, which are only worth having sparse. Those of the other type are rounded to x's.
template <class Stored, class Half>
struct Halves : DecoderDefaults<Atom<Half::kElement>, 16> {
  static constexpr bool kChannelScales = false;

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return std::is_same_v<Stored, Half> ? words[reg] : from_other_half<Half>(words[reg]);
  }
};

}  // namespace sprat::cuda
