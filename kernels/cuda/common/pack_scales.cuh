// Between the portable form's scales and the layout's.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/scale_words.h"
#include "numeric/dequantize.h"

namespace sprat::cuda {

// The stored byte of one block scale.
template <int Scale>
SPRAT_DEVICE uint8_t block_scale_byte(const Layout& layout, const uint8_t* packed, int channel,
                                      int input, uint32_t top) {
  using Form = ScaleWords<Scale>;
  constexpr int kRecordWords = kChunkInputs / Form::kGroup / 2;
  const int group = input % kChunkInputs / Form::kGroup;
  const uint8_t* record =
      packed + layout.record_offset(channel / kPanelChannels, input / kChunkInputs);
  const uint32_t word = reinterpret_cast<const uint32_t*>(
      record)[channel % kPanelChannels / 2 * kRecordWords + group / 2];
  const uint32_t bytes = __funnelshift_r(word, word, Form::kRotation);
  return Form::unpack(bytes >> 8 * (channel % 2 * 2 + group % 2) & 255, top);
}

SPRAT_DEVICE void read_scales(const SpratWeight& weight, const Layout& layout,
                              const uint8_t* packed, int channel, int input, StoredRow& row) {
  const int element = weight.quant.group_scale.element;
  const auto* of_channels = reinterpret_cast<const float*>(packed + layout.channel_scales_offset());
  if (has_channel_scales(weight)) row.channel_scale = of_channels[channel];
  if (element == SPRAT_E8M0) {
    const uint32_t top = __float_as_uint(of_channels[channel]) >> 23;
    row.group_scale =
        e8m0_to_float(block_scale_byte<SPRAT_E8M0>(layout, packed, channel, input, top));
  } else if (element == SPRAT_E4M3) {
    const uint8_t byte = block_scale_byte<SPRAT_E4M3>(layout, packed, channel, input, 0);
    row.group_scale = load_scale(&byte, element, 0);
  } else {
    const int64_t record = layout.record_offset(channel / kPanelChannels, group_of(weight, input));
    row.read_group<Record>(weight.quant, packed + record, channel % kPanelChannels);
  }
}

// Each of these is called by all of a warp, for an even channel and the next.

template <bool Pack>
__device__ void convert_group_records(const SpratWeight& weight, const SpratStored& stored,
                                      int first_channel, int lane, uint8_t* packed) {
  const Layout layout(weight);
  const int channel = first_channel + lane % 2;
  for (int group = lane / 2; group < layout.groups; group += kWarpThreads / 2) {
    uint8_t* record = packed + layout.record_offset(channel / kPanelChannels, group);
    Record::convert<Pack>(weight, stored, channel, group, record);
  }
}

template <bool Pack, int Scale>
__device__ void convert_scale_words(const SpratWeight& weight, const SpratStored& stored,
                                    int first_channel, int lane, uint8_t* packed) {
  using Form = ScaleWords<Scale>;
  constexpr int kRecordWords = kChunkInputs / Form::kGroup / 2;
  const Layout layout(weight);
  const int groups = group_count(weight, weight.k);
  const auto stored_byte = [&](int odd, int group) {
    const int64_t channel = first_channel + odd;
    const bool real = channel < weight.n && group < groups;
    return real ? static_cast<uint8_t*>(stored.scales) + channel * groups + group : nullptr;
  };

  uint32_t tops[2] = {};
  for (int odd = 0; odd < 2 && Scale == SPRAT_E8M0; ++odd) {
    float& scale =
        reinterpret_cast<float*>(packed + layout.channel_scales_offset())[first_channel + odd];
    if constexpr (Pack) {
      for (int group = lane; stored_byte(odd, group); group += kWarpThreads) {
        tops[odd] = at_least(tops[odd], *stored_byte(odd, group));
      }
      tops[odd] = largest_in_warp(tops[odd]);
      if (lane == 0) scale = e8m0_to_float(tops[odd]);
    } else {
      tops[odd] = __float_as_uint(scale) >> 23;
    }
  }

  for (int at = lane; at < layout.groups * kRecordWords; at += kWarpThreads) {
    uint8_t* record =
        packed + layout.record_offset(first_channel / kPanelChannels, at / kRecordWords);
    uint32_t& word = reinterpret_cast<uint32_t*>(
        record)[first_channel % kPanelChannels / 2 * kRecordWords + at % kRecordWords];
    uint32_t bytes = Pack ? 0 : __funnelshift_r(word, word, Form::kRotation);
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      uint8_t* its = stored_byte(byte / 2, 2 * at + byte % 2);
      if (its && Pack) bytes |= uint32_t{Form::pack(*its, tops[byte / 2])} << 8 * byte;
      if (its && !Pack) *its = Form::unpack(bytes >> 8 * byte & 255, tops[byte / 2]);
    }
    if constexpr (Pack) word = __funnelshift_l(bytes, bytes, Form::kRotation);
  }
}

template <bool Pack>
__device__ void convert_scales(const SpratWeight& weight, const SpratStored& stored,
                               int first_channel, int lane, uint8_t* packed) {
  if (weight.quant.group_scale.element == SPRAT_E8M0) {
    convert_scale_words<Pack, SPRAT_E8M0>(weight, stored, first_channel, lane, packed);
  } else if (weight.quant.group_scale.element == SPRAT_E4M3) {
    convert_scale_words<Pack, SPRAT_E4M3>(weight, stored, first_channel, lane, packed);
  } else {
    convert_group_records<Pack>(weight, stored, first_channel, lane, packed);
  }
  if (lane >= 2 || !has_channel_scales(weight)) return;
  convert_channel_scale<Pack>(weight, stored, first_channel + lane,
                              packed + Layout(weight).channel_scales_offset());
}

}  // namespace sprat::cuda
