// From the layout of layout.h to floats.
#pragma once

#include "rocm/hip.h"
#include "rocm/layout.h"

namespace sprat::rocm {

// Of the row that a lane has in one run of a fragment.
SPRAT_DEVICE StoredRow row_in(const uint8_t* fragment, FragmentShape shape, bool is_dealt, int lane,
                              int run) {
  const auto word = [&](int index) {
    return *reinterpret_cast<const uint32_t*>(fragment + shape.word_offset(index, lane));
  };
  StoredRow row{};
  for (int byte = 0; byte < shape.row_bytes(); ++byte) {
    const int in_stream = run * shape.row_bytes() + byte;
    const uint32_t packed = word(in_stream / 4);
    const uint32_t stored = is_dealt ? deal_nibbles<false>(packed, true) : packed;
    row.codes |= uint64_t{stored >> in_stream % 4 * 8 & 255} << 8 * byte;
  }
  if (shape.sparse) row.positions = word(shape.code_words()) >> 8 * run;
  return row;
}

SPRAT_DEVICE StoredRow row_at(const SpratWeight& weight, const uint8_t* packed, int channel,
                              int input) {
  const Layout layout(weight);
  const int lane = input % kRunInputs / kRowInputs * kFragmentSide + channel % kFragmentSide;
  StoredRow row = row_in(packed + layout.fragment_offset(channel, input / kTileK), layout.fragment,
                         weight.quant.element == SPRAT_INT4, lane, input % kTileK / kRunInputs);
  const int64_t record = layout.record_offset(channel / kPanelChannels, group_of(weight, input));
  row.read_group<Record>(weight.quant, packed + record, channel % kPanelChannels);
  if (has_channel_scales(weight)) {
    row.channel_scale = load_float(packed + layout.channel_scales_offset(), SPRAT_FP32, channel);
  }
  return row;
}

constexpr int kTileRows = kTileK / kRowInputs;
constexpr int kDequantizingCtas = kPanelChannels * kTileRows / kThreads;  // For each K tile.

// In both, a thread takes one row, and neighbouring threads write neighbouring inputs.

SPRAT_KERNEL void dequantize_k_tile(SpratWeight weight, const uint8_t* packed, SpratSlab slab) {
  const int tile = cta_index() / kDequantizingCtas, k_tiles = ceil_div(slab.inputs, kTileK);
  const int slot = (cta_index() % kDequantizingCtas * kThreads + thread_index()) / kTileRows;
  const int channel = slab.first_channel + tile / k_tiles * kPanelChannels + slot;
  const int input =
      slab.first_input + tile % k_tiles * kTileK + thread_index() % kTileRows * kRowInputs;
  write_row(slab, weight.quant, row_at(weight, packed, channel, input), channel, input);
}

SPRAT_INLINE int ctas_of_id(const SpratWeight& weight) {
  return ceil_div(weight.k, kThreads * kRowInputs);
}

SPRAT_KERNEL void look_up_id(SpratWeight weight, const uint8_t* packed, SpratLookUp job) {
  const LookedUp id(weight, job, cta_index() / ctas_of_id(weight));
  const int input = (cta_index() % ctas_of_id(weight) * kThreads + thread_index()) * kRowInputs;
  if (input < weight.k) id.write(row_at(weight, packed, id.channel(), input), input);
}

}  // namespace sprat::rocm
