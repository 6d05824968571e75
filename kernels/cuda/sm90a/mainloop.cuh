// The consumers' loop over K. Weights are decoded in registers and are the multiply's operand A.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/sm90a/deferred_output.cuh"
#include "cuda/sm90a/operands.cuh"
#include "cuda/sm90a/promotion.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
using Accumulators = typename Decoder::Atom::Accumulator[kTile.strips()][kTile.tokens / 2];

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
      : ring_(arguments, kept_address<kTile.is_small()>(arguments.shared.barriers)),
        first_stage_(arguments, warp, lane),
        warpgroup_(warp / 4) {}

  // Adds to `accumulators`, and stores the last tile's output if that is waiting.
  SPRAT_DEVICE void run(int k_tiles, int tokens, TileAccumulators& accumulators,
                        DeferredOutput<kTile>& output) {
    const int done = run_while_storing(k_tiles, accumulators, output);
    k_tiles -= done;
    if constexpr (is_fp8(Atom::kInput)) {
      run_with_promotion(k_tiles, accumulators, done);
    } else if constexpr (kTile.is_small()) {
      run_by_warp(k_tiles, accumulators);
    } else if constexpr (kTile.is_elastic()) {
      run_narrowest(k_tiles, __shfl_sync(~0u, tokens, 0), accumulators);
    } else {
      run_by_warpgroup(k_tiles, accumulators);
    }
  }

 private:
  // A lone batch would be overwritten while it is read, so a K tile has two or more.
  static constexpr int kBatch = at_most(kTile.batch, at_most(Span, kChunkInputs) / kStep);

  // Returns how many of the K tiles it took, which is never all.
  SPRAT_DEVICE int run_while_storing(int k_tiles, TileAccumulators& accumulators,
                                     DeferredOutput<kTile>& output) {
    constexpr int kKTiles = DeferredOutput<kTile>::kKTiles;
    int done = 0;
    if constexpr (DeferredOutput<kTile>::kExists) {
      if (output.is_waiting && k_tiles > kKTiles) {
        int batch = 0;
        run_by_warpgroup<kKTiles>(done = kKTiles, accumulators, [&] {
          output.store(batch++, kKTiles * kTileK / (kBatch * kStep));
        });
      } else if (output.is_waiting) {
        output.store(0, 1);
      }
      output = {};  // Frees its registers.
    }
    return done;
  }

  // The warpgroups promote at different times, so that the tensor cores always have work.
  SPRAT_DEVICE void run_with_promotion(int k_tiles, TileAccumulators& accumulators, int done) {
    // Where memory is the limit, promotion is free. Else each costs over half a K tile. A sparse
    // K tile has half as many terms.
    constexpr int kPromotionKTiles = (kTile.warpgroups == 1 ? 2 : 8) << Atom::kSparse;
    Promotion<kTile.tokens / 2> promotions[kStrips];
    int range = max(kPromotionKTiles - kPromotionKTiles / 2 * warpgroup_ - done, 1);
    const bool promotes_any = k_tiles > range;
#pragma unroll 1
    while (true) {
      run_by_warpgroup(min(range, k_tiles), accumulators);
      k_tiles -= range, range = kPromotionKTiles;
      if (k_tiles <= 0) break;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        promotions[strip].take_from(accumulators[strip]);
    }
    if (!promotes_any) return;  // The branch also keeps the accumulators in their registers.
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) promotions[strip].return_to(accumulators[strip]);
    pin_accumulators(accumulators);
  }

  // The accumulators are still zeros.
  template <int Number = 0>
  SPRAT_DEVICE void run_narrowest(int k_tiles, int tokens, TileAccumulators& accumulators) {
    if constexpr (Number + 1 < std::extent_v<decltype(kElasticWidths)>) {
      constexpr int kNext = kElasticWidths[Number + 1];
      if (tokens <= kNext) return run_narrowest<Number + 1>(k_tiles, tokens, accumulators);
    }
    constexpr int kWidth = kElasticWidths[Number];
    typename Atom::Accumulator narrow[1][kWidth / 2] = {};
    run_by_warpgroup<1, kWidth>(k_tiles, narrow, [] {});
    // Adding zero hides the copy from ptxas, which cannot give wgmmas of two widths one place.
#pragma unroll
    for (int at = 0; at < kWidth / 2; ++at) {
      accumulators[0][at] = Number == 0 ? narrow[0][at] : __fadd_rn(narrow[0][at], 0);
    }
  }

  // A warpgroup decodes one batch of steps while the tensor cores multiply the batch before it.
  SPRAT_DEVICE void run_by_warpgroup(int k_tiles, TileAccumulators& accumulators) {
    run_by_warpgroup<1>(k_tiles, accumulators, [] {});
  }

  template <int Unrolled, int Tokens = kTile.tokens>
  SPRAT_DEVICE void run_by_warpgroup(int k_tiles, auto& accumulators, auto during_each_batch) {
    int previous_stage = -1, stage = -1;
    pin_accumulators(accumulators);
#pragma unroll Unrolled
    do {
      Stage operands = first_stage_;
      Decoder decoders[kStrips];
      typename Decoder::LaneWords words[kStrips];
#pragma unroll
      for (int first = 0; first < kTileK; first += kBatch * kStep) {
        const bool new_stage = first % kTile.stage_inputs() == 0;
        if (new_stage) {
          previous_stage = stage, stage = ring_.stage();
          operands = next_stage();
        }
        typename Atom::Operand weights[kBatch * kStrips];
#pragma unroll
        for (int index = 0; index < kBatch * kStrips; ++index) {
          const int input = first + index / kStrips * kStep, strip = index % kStrips;
          if (input % kChunkInputs == 0) operands.load_words(words[strip], input, strip);
          if (input % Span == 0) operands.load_group(decoders[strip], input, strip);
          decode(decoders[strip], words[strip], input % kChunkInputs / kStep, weights[index]);
          pin(weights[index]);
        }
        begin_multiplies();
#pragma unroll
        for (int index = 0; index < kBatch * kStrips; ++index) {
          const int input = first + index / kStrips * kStep;
          multiply_add<Atom>(Width<Tokens>{}, accumulators[index % kStrips], weights[index],
                             operands.x_descriptor(input), input % kChunkInputs / kStep);
        }
        commit_multiplies();
        wait_for_multiplies<1>();
        // Only now has the last batch of the previous stage stopped reading x.
        // The fence is outside the condition: under a branch, it makes ptxas serialize the wgmmas.
        if (new_stage) fence_async_proxy();
        if (new_stage && previous_stage >= 0) ring_.emptied(previous_stage).arrive();
        if ((first + kBatch * kStep) % kTile.stage_inputs() == 0) ring_.advance();
        during_each_batch();
      }
    } while (--k_tiles > 0);
    wait_for_multiplies<0>();
    release(stage);
    pin_accumulators(accumulators);
  }

  // A wgmma takes about as long for 8 tokens as for 32, so the smallest tiles use mma.sync. A whole
  // stage fits in their registers, and goes back to the producer while it is multiplied.
  SPRAT_DEVICE void run_by_warp(int k_tiles, TileAccumulators& totals) {
    using FewTokenDecoder = typename ForFewTokens<Decoder>::type;
    constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
    constexpr int kLoad = 4 / Atom::kXRegisters * kStep;  // The inputs of one ldmatrix.
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      const Stage operands = first_stage_.of_stage(ring_.stage());
      ring_.wait_until_filled();
      FewTokenDecoder decoders[kTileK / Span][kStrips];
      typename Decoder::LaneWords words[kTileK / kChunkInputs][kStrips];
      uint32_t x[kTileK / kLoad][kTokenFragments][4];
#pragma unroll
      for (int input = 0; input < kTileK; input += kSmallestGroup) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (input % Span == 0) operands.load_group(decoders[input / Span][strip], input, strip);
          if (input % kChunkInputs == 0) {
            operands.load_words(words[input / kChunkInputs][strip], input, strip);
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
          if (input == kTileK / 2 && strip == 0) release(ring_.stage());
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
          for (int strip = 0; strip < kStrips; ++strip) {
            group[strip].add_scaled(totals[strip], unscaled[strip]);
          }
        }
      }
      ring_.advance();
    }
  }

  SPRAT_DEVICE Stage next_stage() const {
    // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
    const Stage operands = first_stage_.of_stage(__shfl_sync(~0u, ring_.stage(), 0));
    ring_.wait_until_filled();
    return operands;
  }

  SPRAT_DEVICE static void pin_accumulators(auto& accumulators) {
#pragma unroll
    for (auto& of_strip : accumulators) pin(of_strip);
  }

  // Every thread arrives. One for each warp is no faster, and racecheck cannot follow it.
  SPRAT_DEVICE void release(int stage) const {
    fence_async_proxy();
    ring_.emptied(stage).arrive();
  }

  Ring ring_;
  const Stage first_stage_;
  const int warpgroup_;
};

}  // namespace sprat::cuda::sm90a
