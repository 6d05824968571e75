// The consumers' loop over K. Weights are decoded in registers and are the multiply's operand A.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/sm90a/carry.cuh"
#include "cuda/sm90a/deferred_output.cuh"
#include "cuda/sm90a/operands.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, Tile kTile>
using Sums = typename Decoder::Atom::Sum[kTile.strips()][kTile.tokens / 2];

template <Tile kTile>
SPRAT_DEVICE auto* sums_of_fragment(auto& sums, int index) {
  constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
  return sums[index / kTokenFragments] + index % kTokenFragments * 4;
}

// A step is one multiply. Scales are read again after every `Span` inputs.
template <class Decoder, Tile kTile, int Span>
class Mainloop {
  using Atom = typename Decoder::Atom;
  using TileSums = Sums<Decoder, kTile>;
  using Stage = Operands<kTile, Decoder::kScaleBytes>;
  static constexpr int kStrips = kTile.strips();
  static constexpr int kStep = Atom::kInputs;

 public:
  SPRAT_DEVICE Mainloop(const Arguments& arguments, int warp, int lane)
      : ring_(arguments, kept_address<kTile.is_small()>(arguments.shared.barriers)),
        first_stage_(arguments, warp, lane),
        warpgroup_(warp / 4) {}

  // Adds to `sums`, and stores the last tile's output if that is waiting.
  SPRAT_DEVICE void run(int blocks, TileSums& sums, DeferredOutput<kTile>& output) {
    const int done = run_while_storing(blocks, sums, output);
    blocks -= done;
    if constexpr (is_fp8(Atom::kInput)) {
      run_with_carry(blocks, sums, done);
    } else if constexpr (kTile.is_small()) {
      run_by_warp(blocks, sums);
    } else {
      run_by_warpgroup(blocks, sums);
    }
  }

 private:
  // A lone batch would be overwritten while it is read, so a block has two or more.
  static constexpr int kBatch = at_most(kTile.batch, at_most(Span, kChunkInputs) / kStep);

  // Returns how many of the blocks it took, which is never all.
  SPRAT_DEVICE int run_while_storing(int blocks, TileSums& sums, DeferredOutput<kTile>& output) {
    constexpr int kBlocks = DeferredOutput<kTile>::kBlocks;
    int done = 0;
    if constexpr (DeferredOutput<kTile>::kExists) {
      if (output.is_waiting && blocks > kBlocks) {
        int batch = 0;
        run_by_warpgroup<kBlocks>(done = kBlocks, sums, [&] {
          output.store(batch++, kBlocks * kBlockInputs / (kBatch * kStep));
        });
      } else if (output.is_waiting) {
        output.store(0, 1);
      }
      output = {};  // Frees its registers.
    }
    return done;
  }

  // The warpgroups carry at different times, so that the tensor cores always have work.
  SPRAT_DEVICE void run_with_carry(int blocks, TileSums& sums, int done) {
    // Where memory is the limit, carrying is free. Else each costs over half a block. A sparse
    // block has half as many terms.
    constexpr int kCarryBlocks = (kTile.warpgroups == 1 ? 2 : 8) << Atom::kSparse;
    Carry<kTile.tokens / 2> carries[kStrips];
    int stretch = max(kCarryBlocks - kCarryBlocks / 2 * warpgroup_ - done, 1);
    const bool carries_any = blocks > stretch;
#pragma unroll 1
    while (true) {
      run_by_warpgroup(min(stretch, blocks), sums);
      blocks -= stretch, stretch = kCarryBlocks;
      if (blocks <= 0) break;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) carries[strip].take_from(sums[strip]);
    }
    if (!carries_any) return;  // The branch also keeps the sums in their registers.
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) carries[strip].return_to(sums[strip]);
    pin_sums(sums);
  }

  // A warpgroup decodes one batch of steps while the tensor cores multiply the batch before it.
  SPRAT_DEVICE void run_by_warpgroup(int blocks, TileSums& sums) {
    run_by_warpgroup<1>(blocks, sums, [] {});
  }

  template <int Unrolled>
  SPRAT_DEVICE void run_by_warpgroup(int blocks, TileSums& sums, auto during_each_batch) {
    int previous_stage = -1, stage = -1;
    pin_sums(sums);
#pragma unroll Unrolled
    do {
      Stage operands = first_stage_;
      Decoder decoders[kStrips];
      typename Decoder::LaneWords words[kStrips];
#pragma unroll
      for (int first = 0; first < kBlockInputs; first += kBatch * kStep) {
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
          multiply_add<Atom>(sums[index % kStrips], weights[index], operands.x_descriptor(input),
                             input % kChunkInputs / kStep);
        }
        commit_multiplies();
        wait_for_multiplies<1>();
        // Only now has the last batch of the previous stage stopped reading x.
        if (new_stage && previous_stage >= 0) release(previous_stage);
        if ((first + kBatch * kStep) % kTile.stage_inputs() == 0) ring_.advance();
        during_each_batch();
      }
    } while (--blocks > 0);
    wait_for_multiplies<0>();
    release(stage);
    pin_sums(sums);
  }

  // A wgmma takes about as long for 8 tokens as for 32, so the smallest tiles use mma.sync. A whole
  // stage fits in their registers, and goes back to the producer before it is multiplied.
  SPRAT_DEVICE void run_by_warp(int blocks, TileSums& totals) {
    using FewTokenDecoder = typename ForFewTokens<Decoder>::type;
    constexpr int kTokenFragments = kTile.tokens / kFragmentTokens;
    constexpr int kLoad = 4 / Atom::kXRegisters * kStep;  // The inputs of one ldmatrix.
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      const Stage operands = first_stage_.of_stage(ring_.stage());
      ring_.wait_until_filled();
      FewTokenDecoder decoders[kBlockInputs / Span][kStrips];
      typename Decoder::LaneWords words[kBlockInputs / kChunkInputs][kStrips];
      uint32_t x[kBlockInputs / kLoad][kTokenFragments][4];
#pragma unroll
      for (int input = 0; input < kBlockInputs; input += kSmallestGroup) {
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
      release(ring_.stage());
      ring_.advance();
#pragma unroll
      for (int first = 0; first < kBlockInputs; first += Span) {
        const auto& group = decoders[first / Span];
        TileSums unscaled = {};
        TileSums& sums = FewTokenDecoder::kScalesSums ? unscaled : totals;
#pragma unroll
        for (int index = 0; index < Span / kStep * kStrips; ++index) {
          const int input = first + index / kStrips * kStep, strip = index % kStrips;
          typename Atom::Operand weights;
          decode(group[strip], words[input / kChunkInputs][strip], input % kChunkInputs / kStep,
                 weights);
#pragma unroll
          for (int t = 0; t < kTokenFragments; ++t) {
            warp_multiply_add<Atom>(sums[strip] + 4 * t, weights,
                                    x[input / kLoad][t] + input % kLoad / kStep * Atom::kXRegisters,
                                    input % kChunkInputs / kStep);
          }
        }
        if constexpr (FewTokenDecoder::kScalesSums) {
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            group[strip].add_scaled(totals[strip], unscaled[strip]);
          }
        }
      }
    }
  }

  SPRAT_DEVICE Stage next_stage() const {
    // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
    const Stage operands = first_stage_.of_stage(__shfl_sync(~0u, ring_.stage(), 0));
    ring_.wait_until_filled();
    return operands;
  }

  SPRAT_DEVICE static void pin_sums(auto& sums) {
#pragma unroll
    for (auto& of_strip : sums) pin(of_strip);
  }

  // Every thread arrives. One for each warp is no faster, and racecheck cannot follow it.
  SPRAT_DEVICE void release(int stage) const { ring_.emptied(stage).arrive(); }

  Ring ring_;
  const Stage first_stage_;
  const int warpgroup_;
};

}  // namespace sprat::cuda::sm90a
