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

// Whether this is a row of the table in docs/formats.md.
SPRAT_INLINE bool is_known_format(const SpratWeight& weight) {
  const int element = weight.element, input = weight.input_element;
  const int64_t group = weight.group_size;
  const bool grouped = group == 32 || group == 64 || group == 128 || group == 256;
  if (has_block_scales(weight)) {
    if (weight.sparse || weight.zero_point || input != SPRAT_NONE) return false;
    if (weight.scale_element == SPRAT_E8M0) {
      return (element == SPRAT_E2M1 || element == SPRAT_E4M3) && group == kMxBlock;
    }
    return element == SPRAT_E2M1 && group == 16 && !weight.mx_inputs;
  }
  if (weight.mx_inputs) return false;
  if (weight.sparse && bits_of(element) < 8 && !is_half(weight.scale_element)) return false;
  if (is_half(weight.scale_element)) {
    return is_integer(element) && input == SPRAT_NONE && (grouped || group == 0);
  }
  if (weight.zero_point) return false;
  if (weight.scale_element == SPRAT_INT8) {
    return element == SPRAT_INT4 && input == SPRAT_INT8 && grouped;
  }
  if (weight.scale_element != SPRAT_NONE || group != 0) return false;
  if (is_integer(element)) return input == SPRAT_INT8 || input == element;
  if (is_half(element)) return weight.sparse && input == SPRAT_NONE;
  if (is_fp8(element)) return is_fp8(input);
  return input == SPRAT_NONE && (bits_of(element) == 5 || bits_of(element) == 6);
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
