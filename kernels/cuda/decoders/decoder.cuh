// A decoder turns a lane's packed words into the A operands of an atom. Each has
//
//   Atom, kWords  its multiply, and the words that a lane has of a chunk
//   load_group    reads one group's constants for the lane's two channels, if kScaleBytes is not 0
//   reg           one register of the chunk's operands, as lane_words.h numbers them
//   kAccumulatorFactor    what the final accumulators must be multiplied by
//   scales        with kScalesAccumulators, the two channels' scales that `promote` is to apply
//
// and may name others to take its place: see `ForFewTokens` and those after it.
#pragma once

#include "cuda/common/atom.h"
#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"

namespace sprat::cuda {

template <class AtomType, int Words>
struct DecoderDefaults {
  using Atom = AtomType;
  using LaneWords = uint32_t[Words];
  static constexpr int kWords = Words;
  static constexpr int kScaleBytes = 0;
  // Kernels are compiled for records of these many inputs. The first serve all larger ones too.
  static constexpr int kUsualGroup = kTileK, kLeastGroup = kSmallestGroup;
  static constexpr bool kChannelScales = true;
  static constexpr bool kTokenScales = !is_half(Atom::kInput);
  static constexpr bool kInputScales = false;  // For each K tile of each token.
  static constexpr bool kScalesAccumulators = false;
  static constexpr float kAccumulatorFactor = 1;

  SPRAT_DEVICE void load_group(const Gemm&, const uint8_t* /*scales*/, const uint8_t* /*zeros*/) {}
};

// A pair holds something for each of a lane's channels. This gives both halves that of a
// register's.
template <class Half>
SPRAT_DEVICE typename Half::Pair of_channel(typename Half::Pair pair, int reg) {
  return reg % 2 ? Half::both_high(pair) : Half::both_low(pair);
}

template <class Decoder>
SPRAT_DEVICE void decode(const Decoder& decoder, const typename Decoder::LaneWords& words, int step,
                         typename Decoder::Atom::Operand& operand) {
#pragma unroll
  for (int at = 0; at < 4; ++at) operand[at] = decoder.reg(words, 4 * step + at);
  if constexpr (Decoder::Atom::kSparse) operand[4] = words[Decoder::kWords - 1];
}

// Adds a fragment of one group's sums to their totals, with whatever scales the group still lacks.
template <class Decoder, class Accumulator>
SPRAT_DEVICE void promote(const Decoder& decoder, Accumulator* totals, const Accumulator* sums,
                          float2 input_scales = {}) {
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    if constexpr (Decoder::kScalesAccumulators) {
      float scale = at < 2 ? decoder.scales.x : decoder.scales.y;
      if constexpr (Decoder::kInputScales) scale *= at % 2 ? input_scales.y : input_scales.x;
      totals[at] += sums[at] * scale;
    } else {
      totals[at] += sums[at];
    }
  }
}

// For a mainloop that can scale each group's accumulators, which is cheaper with few tokens.
template <class Decoder>
struct ForFewTokens : std::type_identity<Decoder> {};

// For a kernel that has room for a table in shared memory, and fills it.
template <class Decoder>
struct ForSharedTable : std::type_identity<Decoder> {};

// For a GPU whose tensor cores take int4.
template <class Decoder>
struct ForInt4Cores : std::type_identity<Decoder> {};

}  // namespace sprat::cuda
