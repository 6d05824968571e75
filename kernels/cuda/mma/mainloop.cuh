// The mma.sync mainloop: a ring of cp.async stages, weights decoded in registers as operand A, and
// tokens as operand B, so that up to eight tokens cost one instruction for 256 weights.
#pragma once

#include "cuda/common/output.cuh"
#include "cuda/common/warp_mma.cuh"
#include "cuda/decoders/decoder.cuh"
#include "cuda/mma/stage.cuh"

namespace sprat::cuda::mma {

template <class Decoder, int Tokens>
using StripAccumulators = typename Decoder::Atom::Accumulator[kStripFragments][Tokens / 2];

template <class Decoder, int Tokens, int Slices>
SPRAT_DEVICE void multiply_stage(const Gemm& gemm, const WarpPlace& place,
                                 const Stage<Decoder, Tokens, Slices>& stage,
                                 StripAccumulators<Decoder, Tokens>& accumulators) {
  using Atom = typename Decoder::Atom;
  constexpr int kTokenFragments = Tokens / kFragmentTokens;
  constexpr int kLoadSteps = 4 / Atom::kXRegisters;  // That one ldmatrix serves.
  constexpr bool kPromotes = has_short_accumulators<Atom>() || Decoder::kScalesAccumulators;
  constexpr bool kChunkIsOneGroup = !Decoder::kScaleBytes || Decoder::kLeastGroup >= kChunkInputs;
  constexpr int kTurnSteps = kPromotes && kChunkIsOneGroup ? kLoadSteps : 1;
  const int lane = place.lane;
  typename Decoder::LaneWords words[kStripFragments];
#pragma unroll
  for (int fragment = 0; fragment < kStripFragments; ++fragment) {
    load_lane_words<Decoder>(words[fragment], stage.codes[place.warp][fragment], lane);
  }
  Decoder decoders[kStripFragments];
  uint32_t x[kTokenFragments][4];
#pragma unroll
  for (int step = 0; step < kChunkInputs / Atom::kInputs; step += kTurnSteps) {
    const int input = step * Atom::kInputs, group = input / kSmallestGroup;
    const int groups = kChunkIsOneGroup ? 1 : groups_in_chunk(gemm);
    if (input % kSmallestGroup == 0 && (group == 0 || group < groups)) {
      const uint8_t* record = stage.records[place.warp][group];
#pragma unroll
      for (int fragment = 0; fragment < kStripFragments; ++fragment) {
        const int channel = fragment * kFragmentChannels + lane_channel(lane);
        decoders[fragment].load_group(gemm, record + Decoder::kScaleBytes * channel,
                                      record + StripRecord::kZerosOffset + channel);
      }
    }
    if (step % kLoadSteps == 0) {
#pragma unroll
      for (int t = 0; t < kTokenFragments; ++t) {
        const int piece = stage.swizzled(lane % 8, step / kLoadSteps * 4 + lane / 8);
        load_matrices(x[t], &stage.x[place.slice][t * 8 + lane % 8][piece]);
      }
    }
#pragma unroll
    for (int fragment = 0; fragment < kStripFragments; ++fragment) {
      typename Atom::Operand weights[kTurnSteps];
#pragma unroll
      for (int at = 0; at < kTurnSteps; ++at)
        decode(decoders[fragment], words[fragment], step + at, weights[at]);
#pragma unroll
      for (int t = 0; t < kTokenFragments; ++t) {
        typename Atom::Accumulator fresh[4] = {}, *totals = accumulators[fragment] + 4 * t;
#pragma unroll
        for (int at = 0; at < kTurnSteps; ++at) {
          warp_multiply_add<Atom>(kPromotes ? fresh : totals, weights[at],
                                  x[t] + (step + at) % kLoadSteps * Atom::kXRegisters, step + at);
        }
        if constexpr (Decoder::kInputScales) {
          const float* scales = stage.input_scales() + t * kFragmentTokens + lane_token(lane);
          promote(decoders[fragment], totals, fresh, *reinterpret_cast<const float2*>(scales));
        } else if constexpr (kPromotes) {
          promote(decoders[fragment], totals, fresh);
        }
      }
    }
  }
}

template <int Stages, class Decoder, int Tokens, int Slices>
SPRAT_DEVICE void run_mainloop(const Gemm& gemm, const WarpPlace& place, Range steps,
                               Stage<Decoder, Tokens, Slices>* ring,
                               StripAccumulators<Decoder, Tokens>& accumulators) {
  StageLoader<Decoder, Tokens, Slices> loader(gemm, place, steps.begin);
  const int count = steps.end - steps.begin;
  // Every step commits, with or without copies, so that the count of pending groups stays fixed.
  const auto load = [&](unsigned step) {
    if (step < count) loader.load_next(ring[step % Stages]);
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < Stages - 1; ++step) load(step);
#pragma unroll 1
  for (unsigned step = 0; step < count; ++step) {
    wait_for_copies<Stages - 2>();
    // All threads' copies for this step have landed, and the stage of the last step is free.
    __syncthreads();
    load(step + Stages - 1);
    multiply_stage(gemm, place, ring[step % Stages], accumulators);
  }
}

}  // namespace sprat::cuda::mma
