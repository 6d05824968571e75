// One consumer thread's view of the stage that the ring is at.
#pragma once

#include "cuda/common/output.cuh"
#include "cuda/common/warp_mma.cuh"
#include "cuda/sm90a/pipeline.cuh"
#include "cuda/sm90a/wgmma.cuh"

namespace sprat::cuda::sm90a {

// A step is the 16 inputs of one multiply.
constexpr int kStepInputs = 16;
constexpr int kChunkSteps = kChunkInputs / kStepInputs;
constexpr int kBlockSteps = kBlockInputs / kStepInputs;

// The first of the 16 channels, within the panel, that a consumer warp has of one of its strips.
template <Tile kTile>
SPRAT_DEVICE int warp_channel(int warp, int strip) {
  return (warp / 4 * kTile.strips() + strip) * kStripChannels + warp % 4 * kFragmentChannels;
}

template <Tile kTile>
class Operands {
  static constexpr int kRowBytes = 2 * kChunkInputs;

 public:
  SPRAT_DEVICE Operands(const Arguments& arguments, const Ring& ring, int warp, int lane)
      : arguments_(arguments), ring_(ring) {
    const int channel = warp_channel<kTile>(warp, 0);
    const uint8_t* record = shared_memory + arguments.shared.records;
    codes_ = shared_memory + 2 * kTile.chunk_x_bytes() +
             channel / kFragmentChannels * kFragmentBytes + lane * 16;
    scales_ = record + 2 * (channel + lane_channel(lane));
    zeros_ = record + Record::kZerosOffset + channel + lane_channel(lane);
    x_rows_[0] = shared_memory + swizzled_piece(lane % 8, lane / 8);
    x_rows_[1] = shared_memory + swizzled_piece(lane % 8, lane / 8 + 4);
  }

  // The codes of a chunk: one word a step.
  SPRAT_DEVICE uint4 words(int chunk, int strip) const {
    return *reinterpret_cast<const uint4*>(codes_ + stage() + chunk * kChunkBytes +
                                           strip * kStripBytes);
  }

  template <class Decoder>
  SPRAT_DEVICE void load_group(Decoder& decoder, int step, int strip) const {
    const Gemm& gemm = arguments_.gemm;
    const int record = ring_.stage() * arguments_.shared.stage_record_bytes +
                       (step * kStepInputs >> gemm.group_shift) * gemm.layout.record_bytes;
    decoder.load_group(gemm, scales_ + record + strip * 2 * kStripChannels,
                       zeros_ + record + strip * kStripChannels);
  }

  // All the tile's tokens at one step, for wgmma.
  SPRAT_DEVICE uint64_t x_descriptor(int step) const {
    const int offset =
        step / kChunkSteps * kTile.chunk_x_bytes() + step % kChunkSteps * 2 * kStepInputs;
    return swizzled_rows(ring_.base() + stage()) + offset / 16;
  }

  // Eight tokens at an even step and the next, for mma.sync.
  SPRAT_DEVICE void load_x(uint32_t (&to)[4], int step, int first_token) const {
    load_matrices(to, x_rows_[step % kChunkSteps / 2] + stage() +
                          step / kChunkSteps * kTile.chunk_x_bytes() + first_token * kRowBytes);
  }

 private:
  SPRAT_DEVICE static int swizzled_piece(int row, int piece) {
    return row * kRowBytes + (piece ^ row) * 16;
  }
  SPRAT_DEVICE int stage() const { return ring_.stage() * kTile.stage_bytes(); }

  const Arguments& arguments_;
  const Ring& ring_;
  const uint8_t *codes_, *scales_, *zeros_, *x_rows_[2];  // In the first stage.
};

}  // namespace sprat::cuda::sm90a
