// The portable form, for the pack and unpack routines of all back ends.
#pragma once

#include "numeric/floats.h"
#include "numeric/microscaling.h"

namespace sprat {

// An int8 group scale counts in eighths: the int8 weight is ((code - 8) * scale + 4) >> 3.
constexpr int kGroupScaleFractionBits = 3;

// These take a SpratWeight, or a Format.

SPRAT_INLINE constexpr bool has_channel_scales(const auto& weight) {
  return weight.quant.row_scale.element != SPRAT_NONE;
}

// MX and NVFP4: floats, in small groups that each have a float of one byte for a scale.
SPRAT_INLINE constexpr bool has_block_scales(const auto& weight) {
  const int scale = weight.quant.group_scale.element;
  return scale == SPRAT_E8M0 || scale == SPRAT_E4M3;
}

constexpr int kFp8Block = 128;

// `gemm` quantizes these itself.
SPRAT_INLINE constexpr bool has_block_activations(const auto& weight) {
  return weight.activation.group_scale.element != SPRAT_NONE;
}

SPRAT_INLINE constexpr bool has_mx_activations(const auto& weight) {
  return weight.activation.group_scale.element == SPRAT_E8M0;
}

SPRAT_INLINE constexpr bool has_nvfp4_activations(const auto& weight) {
  return weight.activation.group_scale.element == SPRAT_E4M3;
}

SPRAT_INLINE constexpr bool has_fp8_block_activations(const auto& weight) {
  return weight.activation.group_scale.element == SPRAT_FP32;
}

// What activations are quantized to if their only scale is their token's, or else SPRAT_NONE.
SPRAT_INLINE constexpr int token_element(const auto& weight) {
  return has_block_activations(weight) ? SPRAT_NONE : int{weight.activation.element};
}

// What the multiply takes activations as, if that is a byte each, or else SPRAT_NONE.
SPRAT_INLINE constexpr int byte_input_element(const auto& weight) {
  return has_fp8_block_activations(weight) ? int{weight.activation.element} : token_element(weight);
}

// The scales that the layouts and decoders have been written for. A back end that is listed for a
// format with any other fails to compile.
enum class Scaling { kUnknown, kNone, kChannels, kHalves, kFloats, kTwoLevels, kMx, kNvfp4 };

SPRAT_INLINE constexpr Scaling scaling_of(const auto& weight) {
  const SpratQuant &quant = weight.quant, &activation = weight.activation;
  const int scale = quant.group_scale.element, group = quant.group_scale.group_k;
  const bool grouped = group == 32 || group == 64 || group == 128 || group == 256;
  const bool has_known_activations =
      has_block_activations(weight)
          ? activation.group_scale.element == scale && activation.group_scale.group_k == group &&
                has_nvfp4_activations(weight) == bool(activation.row_scale.element) &&
                (scale != SPRAT_FP32 || (group == kFp8Block && activation.element == SPRAT_E4M3))
          : bool(activation.element) == bool(activation.row_scale.element);
  if (!has_known_activations || (quant.zero_point && !is_half(scale))) return Scaling::kUnknown;
  if (quant.row_scale.element == SPRAT_FP32) {
    if (scale == SPRAT_INT8 && grouped) return Scaling::kTwoLevels;
    if (scale == SPRAT_E4M3 && group == 16) return Scaling::kNvfp4;
    return scale == SPRAT_NONE ? Scaling::kChannels : Scaling::kUnknown;
  }
  if (has_channel_scales(weight)) return Scaling::kUnknown;
  if (scale == SPRAT_E8M0 && group == kMxBlock) return Scaling::kMx;
  if (is_half(scale) && (grouped || group == 0)) return Scaling::kHalves;
  if (scale == SPRAT_FP32 && grouped) return Scaling::kFloats;
  return scale == SPRAT_NONE ? Scaling::kNone : Scaling::kUnknown;
}

// A group's scale, if that is a float.
SPRAT_INLINE float load_scale(const uint8_t* scales, int element, int64_t index) {
  if (element == SPRAT_E8M0) return e8m0_to_float(scales[index]);
  if (element != SPRAT_E4M3) return load_float(scales, element, index);
  return narrow_to_float<float>(uint32_t{scales[index]} << 24, fields_of(SPRAT_E4M3));
}

// Groups needed to cover `columns` inputs.
SPRAT_INLINE int64_t group_count(const SpratWeight& weight, int64_t columns) {
  if (weight.quant.group_scale.element == SPRAT_NONE) return 0;
  return weight.quant.group_scale.group_k ? ceil_div(columns, weight.quant.group_scale.group_k) : 1;
}

SPRAT_INLINE int64_t stored_row_bytes(const SpratWeight& weight) {
  const int64_t codes = weight.quant.sparse ? 2 * ceil_div(weight.k, 4) : weight.k;
  return ceil_div(codes * bits_of(weight.quant.element), 8);
}

SPRAT_INLINE int64_t position_row_bytes(const SpratWeight& weight) {
  return weight.quant.sparse ? ceil_div(weight.k, 8) : 0;
}

// Of one expert's arrays, in the order of SpratStored.
struct StoredBytes {
  int64_t codes, scales, zeros, channel_scales, positions;

  explicit StoredBytes(const SpratWeight& weight)
      : codes(weight.n * stored_row_bytes(weight)),
        scales(weight.n * group_count(weight, weight.k) *
               bits_of(weight.quant.group_scale.element) / 8),
        zeros(weight.n * group_count(weight, weight.k) * weight.quant.zero_point),
        channel_scales(weight.n * bits_of(weight.quant.row_scale.element) / 8),
        positions(weight.n * position_row_bytes(weight)) {}
};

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
  static constexpr int kMostBytes = 3 * Channels;    // But for fp32 scales.

  SPRAT_INLINE static int bytes(const SpratWeight& weight) {
    return (bits_of(weight.quant.group_scale.element) / 8 + weight.quant.zero_point) * Channels;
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
    const int slot = channel % Channels, size = bits_of(weight.quant.group_scale.element) / 8;
    for (int byte = 0; byte < size; ++byte)
      copy(record[slot * size + byte], stored.scales, index * size + byte);
    if (weight.quant.zero_point) copy(record[kZerosOffset + slot], stored.zeros, index);
  }
};

template <bool Pack>
SPRAT_INLINE void convert_channel_scale(const SpratWeight& weight, const SpratStored& stored,
                                        int64_t channel, void* packed_scales) {
  convert_value<Pack>(static_cast<float*>(packed_scales)[channel],
                      static_cast<float*>(stored.channel_scales), channel, channel < weight.n);
}

}  // namespace sprat
