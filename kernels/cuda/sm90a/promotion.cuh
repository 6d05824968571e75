// The loop for FP8, whose wgmma keeps only some 14 bits of a sum. Each group's sums start afresh,
// and are then promoted: scaled, and added to the totals.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/sm90a/operands.cuh"

namespace sprat::cuda::sm90a {

// Registers cannot hold all of a large tile's sums beside its totals. So it goes in two parts, its
// strips or the halves of its tokens. One warpgroup promotes while the other multiplies.
template <int Span, class Decoder, Tile kTile>
SPRAT_DEVICE void run_with_promotion(StageReader<Decoder, kTile>& stages, int k_tiles,
                                     Accumulators<Decoder, kTile>& totals) {
  using Atom = typename Decoder::Atom;
  // A sparse K tile has half as many terms, so two are taken at once.
  constexpr int kKTiles = Atom::kSparse ? 2 : 1;
  constexpr int kStrips = kTile.strips(), kStep = Atom::kInputs, kSteps = kKTiles * Span / kStep;
  constexpr int kPartTokens = kTile.tokens == 256 ? 128 : kTile.tokens;
  constexpr int kStripParts = kTile.tokens / kPartTokens, kParts = kStrips * kStripParts;
  constexpr int kChunks = ceil_div(Span, kChunkInputs);
  constexpr int kSumSets = kTile.is_small() && !(Atom::kSparse && kTile.tokens == 16) ? kParts : 1;
  // A warpgroup must be ready again within the other's multiply. So its next words are on their way
  // while it promotes its last sums.
  constexpr bool kLoadsAhead =
      kStrips == 1 && Span == kTileK && kKTiles == 1 && !kTile.has_input_scales;
  // Bytes are the operands themselves, and so cannot be loaded until those have been read.
  constexpr bool kAreOperands = Decoder::kWords == 8;
  // A fence waits for every load before it. So where loads follow the last multiply, a stage is
  // released by the next K tile's fence.
  constexpr bool kReleasesLate = kTile.has_input_scales || (kLoadsAhead && !kAreOperands);
  // Up to 48 tokens, ptxas 12.9 crashes on a fence among the multiplies, which is 1% faster.
  constexpr bool kFencesLast = __CUDACC_VER_MAJOR__ < 13 && kTile.tokens <= 48 && !kReleasesLate;
  static_assert(Span == kTileK || !(Atom::kSparse || kTile.has_input_scales));

  typename Decoder::LaneWords words[kStrips][kKTiles * kChunks];
  const auto load_words = [&](const auto& operands, unsigned first, int first_chunk = 0) {
#pragma unroll
    for (int index = 0; index < kChunks * kStrips; ++index) {
      const int strip = index / kChunks, chunk = index % kChunks;
      operands.template load_words<Decoder>(words[strip][first_chunk + chunk],
                                            first + chunk * kChunkInputs, strip);
    }
  };
  const auto load_ahead = [&] { load_words(stages.stage(), 0); };
  if constexpr (kLoadsAhead) stages.ring.wait_until_filled(), load_ahead();

  int unreleased = -1;
#pragma unroll 1
  do {
    const int stage = stages.ring.stage();
    const auto operands = stages.stage();
    if constexpr (!kLoadsAhead) stages.ring.wait_until_filled();
    stages.ring.advance();
    // In place of a missing second K tile, the first is multiplied again by zeros.
    const bool has_second = kKTiles == 2 && k_tiles > 1;
    const int second_stage = has_second ? stages.ring.stage() : stage;
    if (has_second) stages.ring.wait_until_filled(), stages.ring.advance();
    const auto second = stages.first_stage.of_stage(second_stage);
    Decoder decoders[kStrips];
    float sums[kSumSets][kPartTokens / 2];
    const auto promote_part = [&](int part) {
      const int strip = part / kStripParts;
      pin(sums[part % kSumSets]);
#pragma unroll
      for (int at = 0; at < kPartTokens / 2; at += 4) {
        const int token = part % kStripParts * kPartTokens + 2 * at;
        promote(decoders[strip], totals[strip] + token / 2, sums[part % kSumSets] + at,
                operands.input_scales(token));
      }
      if (part + kSumSets < kParts) pin(totals[strip]);
    };
    // Unrolled, several groups' sums would be in registers at once.
#pragma unroll 1
    for (unsigned first = 0; first < kTileK; first += Span) {
      if constexpr (!kLoadsAhead) load_words(operands, first);
      if constexpr (kKTiles == 2) {
        load_words(second, 0, kChunks);
#pragma unroll
        for (int index = 0; index < kStrips * kChunks * 4; ++index) {
          words[index / 4 / kChunks][kChunks + index / 4 % kChunks][index % 4] &=
              -uint32_t{has_second};
        }
      }
      typename Atom::Operand weights[kStrips][kSteps];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int strip = part / kStripParts;
        if (part % kStripParts == 0) {
          operands.load_group(decoders[strip], first, strip);
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            decode(decoders[strip], words[strip][step * kStep / kChunkInputs],
                   (first + step * kStep) % kChunkInputs / kStep, weights[strip][step]);
            pin(weights[strip][step]);
          }
        }
        if (part >= kSumSets) wait_for_multiplies<0>(), promote_part(0);
        begin_multiplies();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const unsigned input = first + step * kStep;
          const int token = part % kStripParts * kPartTokens;
          const uint64_t x = step * kStep < kTileK ? operands.x_descriptor(input, token)
                                                   : second.x_descriptor(input - kTileK, token);
          multiply_add<Atom>(Width<kPartTokens>{}, sums[part % kSumSets], weights[strip][step], x,
                             input % kChunkInputs / kStep, step == 0);
        }
        commit_multiplies();
      }
      const bool is_last = first + Span == kTileK;
      const bool has_next = kLoadsAhead && k_tiles > 1;
      if (kReleasesLate) fence_async_proxy();
      if (kReleasesLate && unreleased >= 0) stages.ring.emptied(unreleased).arrive();
      if (has_next) stages.ring.wait_until_filled();
      if (has_next && !kAreOperands) load_ahead();
      if (!kReleasesLate && !kFencesLast) fence_async_proxy();
      if constexpr (kSumSets == 2) wait_for_multiplies<1>(), promote_part(0);
      wait_for_multiplies<0>();
      if (kFencesLast) fence_async_proxy();
      if (is_last && !kReleasesLate) {
        stages.ring.emptied(stage).arrive();
        if (has_second) stages.ring.emptied(second_stage).arrive();
      }
      if (has_next && kAreOperands) load_ahead();
      promote_part(kParts - 1);
    }
    unreleased = stage;
  } while ((k_tiles -= kKTiles) > 0);
  if (kReleasesLate) stages.release(unreleased);
}

}  // namespace sprat::cuda::sm90a
