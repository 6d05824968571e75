#include "cpu/layout.h"
#include "cpu/parallel.h"

namespace sprat::cpu {
namespace {

uint64_t codes_in(const uint8_t* planes, int slot, RowShape shape, bool to_bytes) {
  uint64_t codes = 0;
  for (int first = 0; first < shape.code_bytes(); first += shape.plane_width(first)) {
    const int width = shape.plane_width(first);
    for (int byte = 0; byte < width; ++byte) {
      codes |= uint64_t{planes[first * kStripChannels + slot * width + byte]} << 8 * (first + byte);
    }
  }
  return shape.bits == 4 && !shape.sparse ? deal_nibbles<false>(codes, to_bytes) : codes;
}

// Calls `visit` with each eight of these inputs of a channel, and the first of the eight.
void for_each_row(const SpratWeight& weight, const void* from, int64_t channel, int64_t first_input,
                  int64_t inputs, auto visit) {
  const Layout layout(weight);
  const RowShape shape{bits_of(weight.quant.element), bool(weight.quant.sparse)};
  const auto* packed = static_cast<const uint8_t*>(from);
  const int64_t strip = channel / kStripChannels, slot = channel % kStripChannels;
  StoredRow row{};
  if (has_channel_scales(weight)) {
    row.channel_scale = load_float(packed + layout.channel_scales_offset(), SPRAT_FP32, channel);
  }
  for (int64_t input = first_input; input < first_input + inputs; input += kRowInputs) {
    const uint8_t* planes = packed + layout.row_offset(strip, input / kRowInputs);
    row.codes = codes_in(planes, slot, shape, deals_to_bytes(weight));
    if (shape.sparse) row.positions = planes[shape.positions_offset() + slot];
    const uint8_t* record = packed + layout.record_offset(strip, group_of(weight, input));
    row.read_group<Record>(weight.quant, record, slot);
    visit(row, input);
  }
}

}  // namespace

void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                const SpratContext& context) {
  parallel_each(context, slab.channels, slab.inputs, [&](int64_t index) {
    const int64_t channel = slab.first_channel + index;
    for_each_row(weight, from, channel, slab.first_input, slab.inputs,
                 [&](const StoredRow& row, int64_t input) {
                   write_row(slab, weight.quant, row, channel, input);
                 });
  });
}

void look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
             const SpratContext& context) {
  parallel_each(context, job.count, weight.k, [&](int64_t index) {
    const LookedUp id(weight, job, index);
    for_each_row(weight, from, id.channel(), 0, weight.k,
                 [&](const StoredRow& row, int64_t input) { id.write(row, input); });
  });
}

}  // namespace sprat::cpu
