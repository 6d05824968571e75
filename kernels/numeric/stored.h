// The portable form, for the pack and unpack routines of all back ends.
#pragma once

#include "numeric/floats.h"
#include "numeric/microscaling.h"

namespace sprat {

// An int8 group scale counts in eighths: the int8 weight is ((code - 8) * scale + 4) >> 3.
constexpr int kGroupScaleFractionBits = 3;

// MX and NVFP4: floats, in small groups that each have a float of one byte for a scale.
SPRAT_INLINE bool has_block_scales(const SpratWeight& weight) {
  return weight.scale_element == SPRAT_E8M0 || weight.scale_element == SPRAT_E4M3;
}

// The ways to scale a weight that the layouts have room for. Each back end's decoders say which
// elements go with which, and it refuses the rest.
enum class Scaling { kUnknown, kNoGroups, kHalves, kTwoLevels, kMx, kNvfp4 };

SPRAT_INLINE Scaling scaling_of(const SpratWeight& weight) {
  const int64_t scale = weight.scale_element, group = weight.group_size;
  const bool grouped = group == 32 || group == 64 || group == 128 || group == 256;
  if (weight.zero_point && !is_half(scale)) return Scaling::kUnknown;
  if (scale == SPRAT_E8M0 && group == kMxBlock) return Scaling::kMx;
  if (weight.mx_inputs) return Scaling::kUnknown;
  if (scale == SPRAT_NONE && group == 0) return Scaling::kNoGroups;
  if (is_half(scale) && (grouped || group == 0)) return Scaling::kHalves;
  if (scale == SPRAT_INT8 && grouped) return Scaling::kTwoLevels;
  return scale == SPRAT_E4M3 && group == 16 ? Scaling::kNvfp4 : Scaling::kUnknown;
}

SPRAT_INLINE bool has_channel_scales(const SpratWeight& weight) {
  return !is_half(weight.scale_element) && weight.scale_element != SPRAT_E8M0 &&
         !is_half(weight.element);
}

// A group's scale, if that is a float.
SPRAT_INLINE float load_scale(const uint8_t* scales, int element, int64_t index) {
  if (element == SPRAT_E8M0) return e8m0_to_float(scales[index]);
  if (element != SPRAT_E4M3) return load_float(scales, element, index);
  return narrow_to_float<float>(uint32_t{scales[index]} << 24, fields_of(SPRAT_E4M3));
}

// Groups needed to cover `columns` inputs.
SPRAT_INLINE int64_t group_count(const SpratWeight& weight, int64_t columns) {
  if (weight.scale_element == SPRAT_NONE) return 0;
  return weight.group_size ? ceil_div(columns, weight.group_size) : 1;
}

SPRAT_INLINE int64_t stored_row_bytes(const SpratWeight& weight) {
  const int64_t codes = weight.sparse ? 2 * ceil_div(weight.k, 4) : weight.k;
  return ceil_div(codes * bits_of(weight.element), 8);
}

SPRAT_INLINE int64_t position_row_bytes(const SpratWeight& weight) {
  return weight.sparse ? ceil_div(weight.k, 8) : 0;
}

// From a stored array to a packed value, or else back. If it is not `real`, it is padding.
template <bool Pack, class Value>
SPRAT_INLINE void convert_value(Value& packed, Value* stored, int64_t index, bool real) {
  if constexpr (Pack) {
    packed = real ? stored[index] : 0;
  } else if (real) {
    stored[index] = packed;
  }
}

// One group's scales for `Channels` channels, then their zero points if there are any.
template <int Channels>
struct GroupRecord {
  static constexpr int kZerosOffset = 2 * Channels;  // Only 16-bit scales have zero points.
  static constexpr int kMostBytes = 3 * Channels;

  SPRAT_INLINE static int bytes(const SpratWeight& weight) {
    return (bits_of(weight.scale_element) / 8 + weight.zero_point) * Channels;
  }

  // One channel's part, either way. Padding is packed as a scale whose bits are zero.
  template <bool Pack>
  SPRAT_INLINE static void convert(const SpratWeight& weight, const SpratStored& stored,
                                   int64_t channel, int64_t group, uint8_t* record) {
    const int64_t groups = group_count(weight, weight.k), index = channel * groups + group;
    const auto copy = [&](uint8_t& packed, void* array, int64_t at) {
      convert_value<Pack>(packed, static_cast<uint8_t*>(array), at,
                          channel < weight.n && group < groups);
    };
    const int slot = channel % Channels, size = bits_of(weight.scale_element) / 8;
    for (int byte = 0; byte < size; ++byte)
      copy(record[slot * size + byte], stored.scales, index * size + byte);
    if (weight.zero_point) copy(record[kZerosOffset + slot], stored.zeros, index);
  }
};

template <bool Pack>
SPRAT_INLINE void convert_channel_scale(const SpratWeight& weight, const SpratStored& stored,
                                        int64_t channel, void* packed_scales) {
  convert_value<Pack>(static_cast<float*>(packed_scales)[channel],
                      static_cast<float*>(stored.channel_scales), channel, channel < weight.n);
}

}  // namespace sprat
