// Conversions between fp32 and the 16-bit floats, which need no instruction-set extension.
#pragma once

#include "abi/sprat.h"
#include "numeric/basics.h"

namespace sprat {

SPRAT_INLINE float bf16_to_float(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

SPRAT_INLINE uint16_t float_to_bf16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return value != value ? 0x7fc0 : rounded >> 16;
}

SPRAT_INLINE float fp16_to_float(uint16_t bits) {
#ifdef __HIP_DEVICE_COMPILE__
  return bits_as<_Float16>(bits);
#elif defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = bits_as<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return bits_as<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
#endif
}

SPRAT_INLINE uint16_t float_to_fp16(float value) {
#ifdef __HIP_DEVICE_COMPILE__
  return bits_as<uint16_t>(_Float16(value));
#endif
  const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7fffffff;
  if (value != value) return 0x7e00;
  if (magnitude < bits_as<uint32_t>(0x1p-14f)) {
    // Floats next to 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
    return sign | (bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - bits_as<uint32_t>(0.5f));
  }
  const uint32_t rounded = magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1);
  return sign | at_most(rounded >> 13, 0x7c00u);
}

SPRAT_INLINE float half_to_float(uint16_t bits, int element) {
  return element == SPRAT_BF16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

SPRAT_INLINE uint16_t float_to_half(float value, int element) {
  return element == SPRAT_BF16 ? float_to_bf16(value) : float_to_fp16(value);
}

SPRAT_INLINE float load_float(const void* array, int element, int64_t index) {
  if (element == SPRAT_FP32) return static_cast<const float*>(array)[index];
  return half_to_float(static_cast<const uint16_t*>(array)[index], element);
}

SPRAT_INLINE void store_float(void* array, int element, int64_t index, float value) {
  if (element == SPRAT_FP32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = float_to_half(value, element);
  }
}

}  // namespace sprat
