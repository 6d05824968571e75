// One consumer thread's view of a stage.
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
  static constexpr int kRowBytes = 2 * kChunkInputs, kStepBytes = 2 * kStepInputs;

 public:
  // Of the first stage.
  SPRAT_DEVICE Operands(const Arguments& arguments, int warp, int lane) : arguments_(arguments) {
    const int channel = warp_channel<kTile>(warp, 0);
    codes_ = 2 * kTile.chunk_x_bytes() + channel / kFragmentChannels * kFragmentBytes + lane * 16;
    scales_ = arguments.shared.records + 2 * (channel + lane_channel(lane));
    zeros_ = arguments.shared.records + Record::kZerosOffset + channel + lane_channel(lane);
    x_row_ = lane % 8 * kRowBytes + (lane / 8 ^ lane % 8) * 16;
  }

  SPRAT_DEVICE Operands of_stage(int stage) const {
    Operands moved = *this;
    moved.stage_ = stage * kTile.stage_bytes();
    moved.records_ = stage * arguments_.shared.stage_record_bytes;
    return moved;
  }

  // The codes of a chunk: one word a step.
  SPRAT_DEVICE uint4 words(int chunk, int strip) const {
    const int offset = stage_ + codes_ + chunk * kChunkBytes + strip * kStripBytes;
    return *reinterpret_cast<const uint4*>(shared_memory + offset);
  }

  template <class Decoder>
  SPRAT_DEVICE void load_group(Decoder& decoder, int step, int strip) const {
    const Gemm& gemm = arguments_.gemm;
    const int group = step * kStepInputs >> gemm.group_shift;
    const uint8_t* record = shared_memory + records_ + group * gemm.layout.record_bytes;
    decoder.load_group(gemm, record + scales_ + strip * 2 * kStripChannels,
                       record + zeros_ + strip * kStripChannels);
  }

  // All the tile's tokens at one step, for wgmma.
  SPRAT_DEVICE uint64_t x_descriptor(int step) const {
    const int offset = chunk_of(step) + step % kChunkSteps * kStepBytes;
    return swizzled_rows(shared_address(shared_memory) + stage_) + offset / 16;
  }

  // Eight tokens at an even step and the next, for mma.sync. The swizzle is an exclusive or.
  SPRAT_DEVICE void load_x(uint32_t (&to)[4], int step, int first_token) const {
    const int row = (x_row_ ^ step % kChunkSteps * kStepBytes) + first_token * kRowBytes;
    load_matrices(to, shared_memory + stage_ + chunk_of(step) + row);
  }

 private:
  SPRAT_DEVICE static int chunk_of(int step) { return step / kChunkSteps * kTile.chunk_x_bytes(); }

  const Arguments& arguments_;
  // Byte offsets: of this lane's parts, and of the stage and its records.
  int codes_, scales_, zeros_, x_row_;
  int stage_ = 0, records_ = 0;
};

}  // namespace sprat::cuda::sm90a
