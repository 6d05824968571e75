// Between the portable form and the layout of layout.h.
#pragma once

#include "numeric/sparsity.h"
#include "rocm/hip.h"
#include "rocm/layout.h"

namespace sprat::rocm {

// One lane's words of one fragment. Codes are padded with zeros.
template <bool Pack>
SPRAT_DEVICE void convert_lane(const SpratWeight& weight, const SpratStored& stored, int channel,
                               int k_tile, int lane, uint8_t* fragment) {
  const FragmentShape shape = Layout(weight).fragment;
  for (int at = 0; at < shape.words(); ++at) {
    const bool codes = at < shape.code_words(), dealt = codes && weight.quant.element == SPRAT_INT4;
    auto* array = static_cast<uint8_t*>(codes ? stored.codes : stored.positions);
    const int64_t width = codes ? stored_row_bytes(weight) : position_row_bytes(weight);
    const int row_bytes = codes ? shape.row_bytes() : 1;

    auto& packed = *reinterpret_cast<uint32_t*>(fragment + shape.word_offset(at, lane));
    uint32_t word = Pack ? 0 : dealt ? deal_nibbles<false>(packed, true) : packed;
    for (int byte = 0; byte < 4; ++byte) {
      const int in_stream = codes ? 4 * at + byte : byte, run = in_stream / row_bytes;
      const int64_t row = (k_tile * kTileK + run * kRunInputs) / kRowInputs + lane / kFragmentSide;
      const int64_t column = row * row_bytes + in_stream % row_bytes;
      const bool real = channel < weight.n && column < width;
      if constexpr (Pack) {
        word |= (real    ? array[channel * width + column]
                 : codes ? 0
                         : kFirstPositions * 0x11)
                << 8 * byte;
      } else if (real) {
        array[channel * width + column] = word >> 8 * byte;
      }
    }
    if constexpr (Pack) packed = dealt ? deal_nibbles<true>(word, true) : word;
  }
}

// A CTA for each K tile of a panel.
template <bool Pack>
SPRAT_KERNEL void convert(SpratWeight weight, SpratStored stored, uint8_t* packed) {
  const Layout layout(weight);
  const int panel = cta_index() / layout.k_tiles, k_tile = cta_index() % layout.k_tiles;
  const int lane = thread_index() % kWaveLanes;
  for (int at = thread_index() / kWaveLanes; at < kPanelFragments; at += kThreads / kWaveLanes) {
    const int channel = panel * kPanelChannels + at * kFragmentSide + lane % kFragmentSide;
    convert_lane<Pack>(weight, stored, channel, k_tile, lane,
                       packed + layout.fragment_offset(channel, k_tile));
  }

  if (thread_index() >= kPanelChannels) return;
  const int channel = panel * kPanelChannels + thread_index();
  for (int group = k_tile; group < layout.groups; group += layout.k_tiles) {
    Record::convert<Pack>(weight, stored, channel, group,
                          packed + layout.record_offset(panel, group));
  }
  if (k_tile > 0 || !has_channel_scales(weight)) return;
  convert_channel_scale<Pack>(weight, stored, channel, packed + layout.channel_scales_offset());
}

template <bool Pack>
void launch_convert(const SpratWeight& weight, const SpratStored& stored, void* packed,
                    const SpratContext& context) {
  const Layout layout(weight);
  launch(convert<Pack>, int64_t{layout.panels} * layout.k_tiles, context, weight, stored,
         static_cast<uint8_t*>(packed));
}

}  // namespace sprat::rocm
