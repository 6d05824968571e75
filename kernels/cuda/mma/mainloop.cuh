// The mma.sync mainloop: a ring of cp.async stages, weights decoded in registers as operand A, and
// tokens as operand B, so that up to eight tokens cost one instruction for 256 weights.
#pragma once

#include "cuda/common/int4.cuh"
#include "cuda/common/output.cuh"
#include "cuda/common/warp_mma.cuh"
#include "cuda/mma/copies.cuh"
#include "cuda/mma/plan.h"

namespace sprat::cuda::mma {

constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kStripFragments = kStripChannels / kFragmentChannels;
constexpr int kChunkGroups = kChunkInputs / kSmallestGroup;
constexpr int kRowPieces = kChunkInputs * 2 / 16;  // A piece is the 16 bytes of one copy.
using StripRecord = GroupRecord<kStripChannels>;

template <int Tokens, int Slices>
struct Stage {
  // Piece p of a token sits at p ^ (token % 8), so that ldmatrix meets no bank conflict.
  uint4 x[Slices][Tokens][kRowPieces];
  uint4 codes[kWarps][kStripFragments][kWarpThreads];
  uint8_t records[kWarps][kChunkGroups][StripRecord::bytes(true)];
};

// Where a warp works.
struct WarpPlace {
  int warp, lane, slice;
  int first_channel, first_token;  // Of the warp's strip, and of the tile.
};

// Issues one thread's copies for consecutive steps.
template <int Tokens, int Slices>
class StageLoader {
  static constexpr int kStepInputs = Slices * kChunkInputs;
  static constexpr int kStepPieces = Slices * kRowPieces;
  static constexpr int kTokensAtOnce = kThreads / kStepPieces;
  static constexpr int kRecordPieces = StripRecord::bytes(true) / 16;
  static constexpr int kScalePieces = StripRecord::bytes(false) / 16;
  static_assert(Tokens % kTokensAtOnce == 0 && kTokensAtOnce % 8 == 0);

 public:
  SPRAT_DEVICE StageLoader(const Gemm& gemm, const WarpPlace& place, int first_step)
      : gemm_(gemm), place_(place), input_(first_step * kStepInputs) {
    // A strip past the last panel reads that panel again; its sums are dropped.
    const int panel = min(place.first_channel / kPanelChannels, gemm.layout.panels - 1);
    const int strip = place.first_channel % kPanelChannels / kStripChannels;
    codes_ = gemm.packed + gemm.layout.block_offset(panel, 0) +
             int64_t{first_step * Slices + place.slice} * kChunkBytes + strip * kStripBytes +
             place.lane * 16;

    const int group = place.lane / kRecordPieces, piece = place.lane % kRecordPieces;
    const bool scales = piece < kScalePieces;
    copies_record_ = group < groups_in_chunk(gemm) && (scales || gemm.zero_point);
    record_input_ = place.slice * kChunkInputs + group * kSmallestGroup;
    records_ =
        gemm.packed + gemm.layout.record_offset(panel, 0) +
        (scales ? strip * 2 * kStripChannels + piece * 16
                : Record::kZerosOffset + strip * kStripChannels + (piece - kScalePieces) * 16);

    const int token = place.first_token + threadIdx.x / kStepPieces;
    x_ = gemm.x + token * gemm.x_stride + threadIdx.x % kStepPieces * 8;
    tokens_left_ = gemm.m - token;
  }

  SPRAT_DEVICE static int groups_in_chunk(const Gemm& gemm) {
    return max(kChunkInputs >> gemm.group_shift, 1);
  }

  SPRAT_DEVICE void load_next(Stage<Tokens, Slices>& stage) {
#pragma unroll
    for (int fragment = 0; fragment < kStripFragments; ++fragment) {
      copy_async(&stage.codes[place_.warp][fragment][place_.lane],
                 codes_ + fragment * kFragmentBytes);
    }
    if (copies_record_) {
      const int group = (input_ + record_input_) >> gemm_.group_shift;
      copy_async(reinterpret_cast<uint4*>(stage.records[place_.warp]) + place_.lane,
                 records_ + int64_t{group} * gemm_.layout.record_bytes);
    }
    const int token = threadIdx.x / kStepPieces, piece = threadIdx.x % kStepPieces;
    const bool within_k = input_ + piece * 8 < gemm_.k;
#pragma unroll
    for (int more = 0; more < Tokens; more += kTokensAtOnce) {
      copy_async(&stage.x[piece / kRowPieces][token + more][piece % kRowPieces ^ token % 8],
                 x_ + more * gemm_.x_stride + input_, within_k && more < tokens_left_);
    }
    codes_ += Slices * kChunkBytes;
    input_ += kStepInputs;
  }

 private:
  const Gemm& gemm_;
  const WarpPlace& place_;
  const uint8_t* codes_;
  const uint8_t* records_;
  const uint16_t* x_;
  int input_, record_input_, tokens_left_;
  bool copies_record_;
};

template <int Tokens>
using StripSums = float[kStripFragments][Tokens / 2];

template <class Decoder, int Tokens, int Slices>
SPRAT_DEVICE void multiply_stage(const Gemm& gemm, const WarpPlace& place,
                                 const Stage<Tokens, Slices>& stage, StripSums<Tokens>& sums) {
  constexpr int kTokenFragments = Tokens / kFragmentTokens;
  const int lane = place.lane;
  uint4 words[kStripFragments];
#pragma unroll
  for (int fragment = 0; fragment < kStripFragments; ++fragment) {
    words[fragment] = stage.codes[place.warp][fragment][lane];
  }
  Decoder decoders[kStripFragments];
#pragma unroll
  for (int half = 0; half < kChunkGroups; ++half) {
    if (half == 0 || half < StageLoader<Tokens, Slices>::groups_in_chunk(gemm)) {
      const uint8_t* record = stage.records[place.warp][half];
#pragma unroll
      for (int fragment = 0; fragment < kStripFragments; ++fragment) {
        const int channel = fragment * kFragmentChannels + lane_channel(lane);
        decoders[fragment].load_group(gemm, record + 2 * channel,
                                      record + StripRecord::kZerosOffset + channel);
      }
    }
    uint32_t x[kTokenFragments][4];
#pragma unroll
    for (int t = 0; t < kTokenFragments; ++t) {
      load_matrices(x[t],
                    &stage.x[place.slice][t * 8 + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int fragment = 0; fragment < kStripFragments; ++fragment) {
        uint32_t weights[4];
        decode(decoders[fragment], word_of(words[fragment], 2 * half + step), weights);
#pragma unroll
        for (int t = 0; t < kTokenFragments; ++t) {
          warp_multiply_add<typename Decoder::Half>(sums[fragment] + 4 * t, weights,
                                                    x[t] + 2 * step);
        }
      }
    }
  }
}

template <class Decoder, int Stages, int Tokens, int Slices>
SPRAT_DEVICE void run_mainloop(const Gemm& gemm, const WarpPlace& place, Range steps,
                               Stage<Tokens, Slices>* ring, StripSums<Tokens>& sums) {
  StageLoader<Tokens, Slices> loader(gemm, place, steps.begin);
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
    multiply_stage<Decoder>(gemm, place, ring[step % Stages], sums);
  }
}

}  // namespace sprat::cuda::mma
