// One stage of the `cuda` back end's ring, and the copies that fill it.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/mma/plan.h"

namespace sprat::cuda::mma {

constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kStripFragments = kStripChannels / kFragmentChannels;
constexpr int kPieceBytes = 16;  // Of one copy.
using StripRecord = GroupRecord<kStripChannels>;

template <class Decoder, int Tokens, int Slices>
struct Stage {
  static constexpr int kRowPieces = kChunkInputs * Decoder::Atom::kInputBytes / kPieceBytes;
  static constexpr int kRecordBytes =
      at_least(Decoder::kScaleBytes * kStripChannels, StripRecord::kMostBytes);

  uint4 x[Slices][Tokens][kRowPieces];
  uint8_t codes[kWarps][kStripFragments][ChunkShape{Decoder::kWords}.fragment_bytes()];
  // Each warp's, and then room for the inputs' scales.
  uint8_t records[kWarps + Decoder::kInputScales][kChunkInputs / kSmallestGroup][kRecordBytes];

  SPRAT_DEVICE const float* input_scales() const {
    return reinterpret_cast<const float*>(records[kWarps]);
  }

  // Where a token's piece lies in its row, so that ldmatrix meets no bank conflict.
  SPRAT_DEVICE static int swizzled(int token, int piece) {
    return piece ^ token % 8 * kRowPieces / 8;
  }
};

// Where a warp works.
struct WarpPlace {
  int warp, lane, slice;
  int first_channel;  // Of the warp's strip.
  int token_tile;
  SpratRowTile rows;
};

SPRAT_DEVICE int groups_in_chunk(const Gemm& gemm) {
  return max(kChunkInputs >> gemm.group_shift, 1);
}

// Issues one thread's copies for consecutive steps.
template <class Decoder, int Tokens, int Slices>
class StageLoader {
  using Target = Stage<Decoder, Tokens, Slices>;
  static constexpr ChunkShape kChunk{Decoder::kWords};
  static constexpr int kChunkBytes = kChunk.bytes(), kStripBytes = kChunk.strip_bytes();
  static constexpr int kInputBytes = Decoder::Atom::kInputBytes;
  static constexpr int kStepInputs = Slices * kChunkInputs;
  static constexpr int kStepPieces = Slices * Target::kRowPieces;
  static constexpr int kTokensAtOnce = kThreads / kStepPieces;
  static constexpr int kRecordPieces = Target::kRecordBytes / kPieceBytes;
  static constexpr int kScaleBytes = Decoder::kScaleBytes * kStripChannels;
  static_assert(kTokensAtOnce % 8 == 0);

 public:
  SPRAT_DEVICE StageLoader(const Gemm& gemm, const WarpPlace& place, int first_step)
      : gemm_(gemm), place_(place), input_(first_step * kStepInputs) {
    // A strip past the last panel reads that panel again; its accumulators are dropped.
    const int panel = min(place.first_channel / kPanelChannels, gemm.layout.panels - 1);
    const int strip = place.first_channel % kPanelChannels / kStripChannels;
    const uint8_t* packed = gemm.packed_of(place.rows.expert);
    codes_ = packed + gemm.layout.k_tile_offset(panel, 0) +
             int64_t{first_step * Slices + place.slice} * kChunkBytes + strip * kStripBytes +
             place.lane * kPieceBytes;

    const int group = place.lane / kRecordPieces, byte = place.lane % kRecordPieces * kPieceBytes;
    const bool scales = byte < kScaleBytes;
    copies_record_ = kScaleBytes && group < groups_in_chunk(gemm) && (scales || gemm.zero_point);
    record_input_ = place.slice * kChunkInputs + group * kSmallestGroup;
    records_ = packed + gemm.layout.record_offset(panel, 0) +
               (scales ? strip * kScaleBytes + byte
                       : Record::kZerosOffset + strip * kStripChannels + byte - kScaleBytes);

    const int token = place.rows.begin + threadIdx.x / kStepPieces;
    x_ = gemm.x + token * gemm.x_row_bytes + threadIdx.x % kStepPieces * kPieceBytes;
    tokens_left_ = place.rows.end - token;
  }

  SPRAT_DEVICE void load_next(Target& stage) {
    uint8_t* codes =
        reinterpret_cast<uint8_t*>(stage.codes[place_.warp]) + place_.lane * kPieceBytes;
#pragma unroll
    for (int byte = 0; byte < kStripBytes; byte += kWarpThreads * kPieceBytes) {
      copy_async(codes + byte, codes_ + byte);
    }
    if (copies_record_) {
      const int group = (input_ + record_input_) >> gemm_.group_shift;
      copy_async(reinterpret_cast<uint4*>(stage.records[place_.warp]) + place_.lane,
                 records_ + int64_t{group} * gemm_.layout.record_bytes);
    }
    if constexpr (Decoder::kInputScales) {
      const int first = threadIdx.x * kPieceBytes / sizeof(float);
      const int64_t index = gemm_.input_scale_index(place_.token_tile, input_ / kTileK, Tokens);
      if (first < Tokens)
        copy_async(stage.records[kWarps][0] + first * sizeof(float),
                   gemm_.input_scales + index + first);
    }
    const int token = threadIdx.x / kStepPieces, piece = threadIdx.x % kStepPieces;
    const bool within_k = input_ + piece * kPieceBytes / kInputBytes < gemm_.k;
#pragma unroll
    for (int more = 0; more < Tokens; more += kTokensAtOnce) {
      if (kTokensAtOnce > Tokens && token >= Tokens) break;
      copy_async(&stage.x[piece / Target::kRowPieces][token + more]
                         [Target::swizzled(token, piece % Target::kRowPieces)],
                 x_ + more * gemm_.x_row_bytes + unsigned(input_) * kInputBytes,
                 within_k && more < tokens_left_);
    }
    codes_ += Slices * kChunkBytes;
    input_ += kStepInputs;
  }

 private:
  const Gemm& gemm_;
  const WarpPlace& place_;
  const uint8_t *codes_, *records_, *x_;
  int input_, record_input_, tokens_left_;
  bool copies_record_;
};

}  // namespace sprat::cuda::mma
