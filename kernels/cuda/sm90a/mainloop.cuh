// The consumers' loop over K. Weights are decoded in registers and are the multiply's operand A.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/sm90a/promotion.cuh"
#include "cuda/sm90a/swapped.cuh"

namespace sprat::cuda::sm90a {

template <Tile kTile>
SPRAT_DEVICE auto* accumulators_of_fragment(auto& accumulators, int index) {
  constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  return accumulators[index / kTokenFragments] + index % kTokenFragments * 4;
}

// A step is one multiply. Scales are read again after every `Span` inputs.
template <class Decoder, Tile kTile, int Span>
class Mainloop {
  using Atom = typename Decoder::Atom;
  using TileAccumulators = Accumulators<Decoder, kTile>;
  using Stage = Operands<kTile, Decoder::kScaleBytes>;
  static constexpr int kStrips = kTile.strips();
  static constexpr int kStep = Atom::kInputs;

 public:
  SPRAT_DEVICE Mainloop(const Arguments& arguments, int warp, int lane)
      : stages_(arguments, warp, lane), warp_(warp), lane_(lane) {}

  SPRAT_DEVICE void run(int k_tiles, int tokens, TileAccumulators& accumulators) {
    if constexpr (kTile.is_swapped()) {
      tokens = warp_uniform(tokens);
      k_tiles = run_swapped<true>(stages_, k_tiles, tokens, warp_, lane_, accumulators);
      if (k_tiles > 0) run_swapped<false>(stages_, k_tiles, tokens, warp_, lane_, accumulators);
    } else if constexpr (kTile.promotes) {
      run_with_promotion<Span>(stages_, k_tiles, accumulators);
    } else if constexpr (kTile.is_small()) {
      run_by_warp(k_tiles, accumulators);
    } else if constexpr (kTile.is_elastic()) {
      run_narrowest(k_tiles, warp_uniform(tokens), accumulators);
    } else {
      run_by_warpgroup(k_tiles, accumulators[0]);
    }
  }

 private:
  // A lone batch would be overwritten while it is read, so a K tile has two or more.
  static constexpr int kBatch = at_most(kTile.batch, at_most(Span, kChunkInputs) / kStep);

  // The accumulators are still zeros.
  template <int Number = 0>
  SPRAT_DEVICE void run_narrowest(int k_tiles, int tokens, TileAccumulators& accumulators) {
    if constexpr (Number + 1 < Tile::kWidths) {
      constexpr int kNext = kTile.width(Number + 1);
      if (tokens <= kNext) return run_narrowest<Number + 1>(k_tiles, tokens, accumulators);
    }
    constexpr int kWidth = kTile.width(Number);
    typename Atom::Accumulator narrow[kWidth / 2] = {};
    run_by_warpgroup<kWidth>(k_tiles, narrow);
    // Adding zero hides the copy from ptxas, which cannot give wgmmas of two widths one place.
#pragma unroll
    for (int at = 0; at < kWidth / 2; ++at) {
      accumulators[0][at] = Number == 0 ? narrow[at] : __fadd_rn(narrow[at], 0);
    }
  }

  // A warpgroup decodes one batch of steps while the tensor cores multiply the batch before it.
  template <int Tokens = kTile.tokens>
  SPRAT_DEVICE void run_by_warpgroup(int k_tiles, auto& accumulators) {
    static_assert(kStrips == 1);
    int previous_stage = -1, stage = -1;
    pin(accumulators);
#pragma unroll 1
    do {
      Stage operands = stages_.first_stage;
      Decoder decoder;
      typename Decoder::LaneWords words;
#pragma unroll
      for (int first = 0; first < kTileK; first += kBatch * kStep) {
        const bool new_stage = first % kTile.stage_inputs() == 0;
        if (new_stage) {
          previous_stage = stage, stage = stages_.ring.stage();
          operands = stages_.next_stage();
        }
        typename Atom::Operand weights[kBatch];
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          const int input = first + step * kStep;
          if (input % kChunkInputs == 0) operands.template load_words<Decoder>(words, input, 0);
          if (input % Span == 0) operands.load_group(decoder, input, 0);
          decode(decoder, words, input % kChunkInputs / kStep, weights[step]);
          pin(weights[step]);
        }
        begin_multiplies();
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          const int input = first + step * kStep;
          multiply_add<Atom>(Width<Tokens>{}, accumulators, weights[step],
                             operands.x_descriptor(input), input % kChunkInputs / kStep);
        }
        commit_multiplies();
        wait_for_multiplies<1>();
        // Only now has the last batch of the previous stage stopped reading x.
        // The fence is outside the condition: under a branch, it makes ptxas serialize the wgmmas.
        if (new_stage) fence_async_proxy();
        if (new_stage && previous_stage >= 0) stages_.ring.emptied(previous_stage).arrive();
        if ((first + kBatch * kStep) % kTile.stage_inputs() == 0) stages_.ring.advance();
      }
    } while (--k_tiles > 0);
    wait_for_multiplies<0>();
    stages_.release(stage);
    pin(accumulators);
  }

  // A wgmma takes about as long for 8 tokens as for 32, so the smallest tiles use mma.sync. A whole
  // stage fits in their registers, and goes back to the producer while it is multiplied.
  SPRAT_DEVICE void run_by_warp(int k_tiles, TileAccumulators& totals) {
    using FewTokenDecoder = typename ForFewTokens<Decoder>::type;
    constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
    constexpr int kLoad = 4 / Atom::kXRegisters * kStep;  // The inputs of one ldmatrix.
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      const Stage operands = stages_.stage();
      stages_.ring.wait_until_filled();
      FewTokenDecoder decoders[kTileK / Span][kStrips];
      typename Decoder::LaneWords words[kTileK / kChunkInputs][kStrips];
      uint32_t x[kTileK / kLoad][kTokenFragments][4];
#pragma unroll
      for (int input = 0; input < kTileK; input += kSmallestGroup) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (input % Span == 0) operands.load_group(decoders[input / Span][strip], input, strip);
          if (input % kChunkInputs == 0) {
            operands.template load_words<Decoder>(words[input / kChunkInputs][strip], input, strip);
          }
        }
#pragma unroll
        for (int t = 0; t < kTokenFragments; ++t) {
          if (input % kLoad == 0) operands.load_x(x[input / kLoad][t], input, t * kFragmentTokens);
        }
      }
#pragma unroll
      for (int first = 0; first < kTileK; first += Span) {
        const auto& group = decoders[first / Span];
        TileAccumulators unscaled = {};
        TileAccumulators& accumulators = FewTokenDecoder::kScalesAccumulators ? unscaled : totals;
#pragma unroll
        for (int index = 0; index < Span / kStep * kStrips; ++index) {
          const int input = first + index / kStrips * kStep, strip = index % kStrips;
          // The fence waits for the loads, so it comes once they have had time to land.
          if (input == kTileK / 2 && strip == 0) stages_.release(stages_.ring.stage());
          typename Atom::Operand weights;
          decode(group[strip], words[input / kChunkInputs][strip], input % kChunkInputs / kStep,
                 weights);
#pragma unroll
          for (int t = 0; t < kTokenFragments; ++t) {
            warp_multiply_add<Atom>(accumulators[strip] + 4 * t, weights,
                                    x[input / kLoad][t] + input % kLoad / kStep * Atom::kXRegisters,
                                    input % kChunkInputs / kStep);
          }
        }
        if constexpr (FewTokenDecoder::kScalesAccumulators) {
#pragma unroll
          for (int index = 0; index < kStrips * kTokenFragments; ++index) {
            promote(group[index / kTokenFragments], accumulators_of_fragment<kTile>(totals, index),
                    accumulators_of_fragment<kTile>(unscaled, index));
          }
        }
      }
      stages_.ring.advance();
    }
  }

  StageReader<Decoder, kTile> stages_;
  const int warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
