// The consumers' loop over K. Weights are decoded in registers and are the multiply's operand A.
#pragma once

#include "cuda/common/int4.cuh"
#include "cuda/sm90a/operands.cuh"

namespace sprat::cuda::sm90a {

template <Tile kTile>
using Sums = float[kTile.strips()][kTile.tokens / 2];

template <Tile kTile>
SPRAT_DEVICE auto* sums_of_fragment(auto& sums, int index) {
  constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  return sums[index / kTokenFragments] + index % kTokenFragments * 4;
}

// Scales are read again after every `Span` inputs.
template <class Decoder, Tile kTile, int Span>
class Mainloop {
  using Half = typename Decoder::Half;
  using FewTokenDecoder = typename Decoder::ForFewTokens;
  using Chains = Sums<kTile>[kTile.chains];
  static constexpr int kStrips = kTile.strips();
  static constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  static constexpr int kSpanSteps = Span / kStepInputs;

 public:
  SPRAT_DEVICE Mainloop(const Arguments& arguments, int warp, int lane)
      : ring_(arguments), operands_(arguments, warp, lane) {}

  SPRAT_DEVICE void run(int blocks, Sums<kTile>& sums) {
    Chains chains = {};
    if constexpr (kTile.batch == 0) {
      run_by_warp(blocks, chains);
    } else {
      run_by_warpgroup(blocks, chains);
    }
#pragma unroll
    for (int index = 0; index < kStrips * kTile.tokens / 2; ++index) {
      const int strip = index / (kTile.tokens / 2), at = index % (kTile.tokens / 2);
      sums[strip][at] = chains[0][strip][at];
#pragma unroll
      for (int chain = 1; chain < kTile.chains; ++chain) {
        sums[strip][at] += chains[chain][strip][at];
      }
    }
  }

 private:
  // A warpgroup decodes one batch of steps while the tensor cores multiply the batch before it.
  SPRAT_DEVICE void run_by_warpgroup(int blocks, Chains& chains) {
    constexpr int kBatch = at_most(kTile.batch, kSpanSteps);
    static_assert(kBatch < kBlockSteps, "a lone batch would be overwritten while it is read");
    int previous_stage = -1;
    pin_chains(chains);
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      const Operands<kTile> operands = operands_.of_stage(ring_.stage());
      ring_.wait_until_filled();
      Decoder decoders[kStrips];
      uint4 words[kStrips];
#pragma unroll
      for (int first = 0; first < kBlockSteps; first += kBatch) {
        uint32_t weights[kBatch * kStrips][4];
#pragma unroll
        for (int index = 0; index < kBatch * kStrips; ++index) {
          const int step = first + index / kStrips, strip = index % kStrips;
          if (step % kChunkSteps == 0) words[strip] = operands.words(step / kChunkSteps, strip);
          if (step % kSpanSteps == 0) operands.load_group(decoders[strip], step, strip);
          decode(decoders[strip], word_of(words[strip], step % kChunkSteps), weights[index]);
          pin(weights[index]);
        }
        begin_multiplies();
#pragma unroll
        for (int index = 0; index < kBatch * kStrips; ++index) {
          const int step = first + index / kStrips, strip = index % kStrips;
          multiply_add<Half>(chains[step % kTile.chains][strip], weights[index],
                             operands.x_descriptor(step));
        }
        commit_multiplies();
        wait_for_multiplies<1>();
        // Only now has the last batch of the previous stage stopped reading x.
        if (first == 0 && previous_stage >= 0) release(previous_stage);
      }
      previous_stage = ring_.stage();
      ring_.advance();
    }
    wait_for_multiplies<0>();
    release(previous_stage);
    pin_chains(chains);
  }

  // A wgmma takes about as long for 8 tokens as for 32, so the smallest tiles use mma.sync. A whole
  // stage fits in their registers, and goes back to the producer before it is multiplied.
  SPRAT_DEVICE void run_by_warp(int blocks, Chains& chains) {
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      const Operands<kTile> operands = operands_.of_stage(ring_.stage());
      ring_.wait_until_filled();
      FewTokenDecoder decoders[kBlockSteps / kSpanSteps][kStrips];
      uint4 words[kBlockSteps / kChunkSteps][kStrips];
      uint32_t x[kBlockSteps / 2][kTokenFragments][4];
#pragma unroll
      for (int step = 0; step < kBlockSteps; step += 2) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (step % kSpanSteps == 0) {
            operands.load_group(decoders[step / kSpanSteps][strip], step, strip);
          }
          if (step % kChunkSteps == 0) {
            words[step / kChunkSteps][strip] = operands.words(step / kChunkSteps, strip);
          }
        }
#pragma unroll
        for (int t = 0; t < kTokenFragments; ++t) {
          operands.load_x(x[step / 2][t], step, t * kFragmentTokens);
        }
      }
      release(ring_.stage());
      ring_.advance();
#pragma unroll
      for (int first = 0; first < kBlockSteps; first += kSpanSteps) {
        const auto& group = decoders[first / kSpanSteps];
        Chains unscaled = {};
        Chains& sums = FewTokenDecoder::kScalesSums ? unscaled : chains;
#pragma unroll
        for (int index = 0; index < kSpanSteps * kStrips; ++index) {
          const int step = first + index / kStrips, strip = index % kStrips;
          uint32_t weights[4];
          decode(group[strip], word_of(words[step / kChunkSteps][strip], step % kChunkSteps),
                 weights);
#pragma unroll
          for (int t = 0; t < kTokenFragments; ++t) {
            warp_multiply_add<Half>(sums[step % kTile.chains][strip] + 4 * t, weights,
                                    x[step / 2][t] + step % 2 * 2);
          }
        }
        if constexpr (FewTokenDecoder::kScalesSums) {
#pragma unroll
          for (int index = 0; index < kTile.chains * kStrips; ++index) {
            const int chain = index / kStrips, strip = index % kStrips;
            group[strip].add_scaled(chains[chain][strip], unscaled[chain][strip]);
          }
        }
      }
    }
  }

  SPRAT_DEVICE static void pin_chains(Chains& chains) {
#pragma unroll
    for (int index = 0; index < kTile.chains * kStrips; ++index) {
      pin(chains[index / kStrips][index % kStrips]);
    }
  }

  // Every thread arrives. One for each warp is no faster, and racecheck cannot follow it.
  SPRAT_DEVICE void release(int stage) const { ring_.emptied(stage).arrive(); }

  Ring ring_;
  const Operands<kTile> operands_;
};

}  // namespace sprat::cuda::sm90a
