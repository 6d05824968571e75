// One consumer thread's view of a stage.
#pragma once

#include "cuda/common/output.cuh"
#include "cuda/common/warp_mma.cuh"
#include "cuda/sm90a/pipeline.cuh"
#include "cuda/sm90a/wgmma.cuh"

namespace sprat::cuda::sm90a {

// The first of the 16 channels, within the panel, that a consumer warp has of one of its strips.
template <Tile kTile>
SPRAT_DEVICE int warp_channel(int warp, int strip) {
  return (warp / 4 * kTile.strips() + strip) * kStripChannels + warp % 4 * kFragmentChannels;
}

// Inputs are counted from the start of the K tile.
template <Tile kTile, int ScaleBytes>
class Operands {
 public:
  // Of the first stage.
  SPRAT_DEVICE Operands(const Arguments& arguments, int warp, int lane)
      : arguments_(&arguments), lane_(lane), base_(warp_uniform(shared_address(shared_memory))) {
    const int channel = warp_channel<kTile>(warp, 0);
    constexpr auto kept = kept_address<kTile.is_small()>;
    codes_ = kept(kTile.boxes() * kTile.box_bytes() +
                  channel / kFragmentChannels * kTile.chunk.fragment_bytes());
    scales_ = kept(arguments.shared.records + ScaleBytes * (channel + lane_channel(lane)));
    zeros_ = kept(arguments.shared.records + Record::kZerosOffset + channel + lane_channel(lane));
    x_row_ = kept(lane % 8 * kBoxRowBytes + (lane / 8 ^ lane % 8) * 16);
    input_scales_ = kept_address<false>(arguments.shared.input_scales + 4 * lane_token(lane));
    // Or else it is read again from a special register, on the critical path.
    constexpr bool kIsTight = kTile.tokens == 256 && kTile.chunk.lane_words == 9;
    if (kTile.is_small() || kTile.promotes || kIsTight) lane_ = __shfl_sync(~0u, lane, lane);
  }

  SPRAT_DEVICE Operands of_stage(int stage) const {
    Operands moved = *this;
    moved.stage_ = stage * kTile.stage_bytes();
    moved.input_scales_ += stage * kTile.input_scale_bytes();
    moved.records_ = stage * arguments_->shared.stage_record_bytes;
    return moved;
  }

  template <class Decoder>
  SPRAT_DEVICE void load_words(typename Decoder::LaneWords& to, int input, int strip) const {
    const int chunk = input % kTile.stage_inputs() / kChunkInputs;
    const int offset =
        stage_ + codes_ + chunk * kTile.chunk.bytes() + strip * kTile.chunk.strip_bytes();
    load_lane_words<Decoder>(to, shared_pointer(offset), lane_);
  }

  template <class Decoder>
  SPRAT_DEVICE void load_group(Decoder& decoder, int input, int strip) const {
    const Gemm& gemm = arguments_->gemm;
    const int record = records_ + (Decoder::kLeastGroup == Decoder::kUsualGroup
                                       ? input / Decoder::kLeastGroup * ScaleBytes * kPanelChannels
                                       : (input >> gemm.group_shift) * gemm.layout.record_bytes);
    decoder.load_group(gemm, shared_pointer(record + scales_ + strip * ScaleBytes * kStripChannels),
                       shared_pointer(record + zeros_ + strip * kStripChannels));
  }

  // Of this lane's two tokens in a fragment.
  SPRAT_DEVICE float2 input_scales(int first_token) const {
    if constexpr (!kTile.has_input_scales) return {};
    return *reinterpret_cast<const float2*>(shared_pointer(input_scales_ + 4 * first_token));
  }

  // The tile's tokens at one step, for wgmma.
  SPRAT_DEVICE uint64_t x_descriptor(int input, int first_token = 0) const {
    return swizzled_rows(base_ + stage_,
                         box_of(input) + first_token * kBoxRowBytes + byte_of(input));
  }

  // For a swapped tile: the whole panel at one step, its scales, and those of the tokens.
  SPRAT_DEVICE uint64_t weights_descriptor(int input) const {
    return plain_matrices(base_ + stage_, kTile.boxes() * kTile.box_bytes() +
                                              input / kChunkInputs * kTile.chunk.bytes() +
                                              input % kChunkInputs * 8);
  }
  SPRAT_DEVICE const float* panel_scales() const {
    return reinterpret_cast<const float*>(shared_memory + arguments_->shared.records + records_);
  }
  SPRAT_DEVICE const float* token_scales() const {
    return reinterpret_cast<const float*>(shared_pointer(input_scales_)) - lane_token(lane_);
  }

  // 64 bytes of eight tokens, for mma.sync. The swizzle is an exclusive or.
  SPRAT_DEVICE void load_x(uint32_t (&to)[4], int input, int first_token) const {
    const int row = (x_row_ ^ byte_of(input)) + first_token * kBoxRowBytes;
    load_matrices(to, shared_pointer(stage_ + box_of(input) + row));
  }

 private:
  SPRAT_DEVICE static int box_of(int input) {
    return input % kTile.stage_inputs() * kTile.input_bytes / kBoxRowBytes * kTile.box_bytes();
  }
  SPRAT_DEVICE static int byte_of(int input) { return input * kTile.input_bytes % kBoxRowBytes; }

  const Arguments* arguments_;
  int lane_;
  uint32_t base_;
  // Byte offsets: of this lane's parts, and of the stage and its records.
  int codes_, scales_, zeros_, x_row_, input_scales_;
  int stage_ = 0, records_ = 0;
};

// A consumer thread's way round the ring.
template <class Decoder, Tile kTile>
struct StageReader {
  using Stage = Operands<kTile, Decoder::kScaleBytes>;
  Ring ring;
  const Stage first_stage;

  SPRAT_DEVICE StageReader(const Arguments& arguments, int warp, int lane)
      : ring(arguments, kTile.is_small()
                            ? kept_address<true>(arguments.shared.barriers)
                            : warp_uniform(kept_address<false>(arguments.shared.barriers))),
        first_stage(arguments, warp, lane) {}

  SPRAT_DEVICE Stage stage() const { return first_stage.of_stage(ring.stage()); }

  SPRAT_DEVICE Stage next_stage() const {
    ring.wait_until_filled();
    return stage();
  }

  // Every thread arrives. One for each warp is no faster, and racecheck cannot follow it.
  SPRAT_DEVICE void release(int stage) const {
    fence_async_proxy();
    ring.emptied(stage).arrive();
  }
};

template <class Decoder, Tile kTile>
using Accumulators = typename Decoder::Atom::Accumulator[kTile.strips()][kTile.tokens / 2];

}  // namespace sprat::cuda::sm90a
