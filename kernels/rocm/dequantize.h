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

constexpr int kTileRows = kTileK / kRowInputs;
constexpr int kDequantizingCtas = kPanelChannels * kTileRows / kThreads;  // For each K tile.

// A thread takes one row. Neighbouring threads write neighbouring inputs.
SPRAT_KERNEL void dequantize_k_tile(SpratWeight weight, const uint8_t* packed, FloatMatrix to) {
  constexpr int kRunRows = kRunInputs / kRowInputs;
  const Layout layout(weight);
  const int tile = cta_index() / kDequantizingCtas;
  const int panel = tile / layout.k_tiles, k_tile = tile % layout.k_tiles;
  const int slot = (cta_index() % kDequantizingCtas * kThreads + thread_index()) / kTileRows;
  const int index = thread_index() % kTileRows, input = k_tile * kTileK + index * kRowInputs;
  const int channel = panel * kPanelChannels + slot;
  const int lane = index % kRunRows * kFragmentSide + slot % kFragmentSide;
  StoredRow row = row_in(packed + layout.fragment_offset(channel, k_tile), layout.fragment,
                         weight.quant.element == SPRAT_INT4, lane, index / kRunRows);
  const uint8_t* record = packed + layout.record_offset(panel, group_of(weight, input));
  row.read_group<Record>(weight.quant, record, slot);
  if (has_channel_scales(weight)) {
    row.channel_scale = load_float(packed + layout.channel_scales_offset(), SPRAT_FP32, channel);
  }
  to.write(weight, row, channel, input);
}

}  // namespace sprat::rocm
