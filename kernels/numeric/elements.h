// Facts about the narrow number types, and their conversion to and from fp32.
#pragma once

#include "abi/sprat.h"
#include "numeric/basics.h"

namespace sprat {

// Without branches. Given more of those on an element, nvcc spends minutes threading jumps.
template <int... Elements>
SPRAT_INLINE constexpr bool is_one_of(int element) {
  return (... | (1u << Elements)) >> element & 1;
}

SPRAT_INLINE constexpr bool is_integer(int element) {
  return is_one_of<SPRAT_INT2, SPRAT_INT3, SPRAT_INT4, SPRAT_INT8>(element);
}
SPRAT_INLINE constexpr bool has_value_table(int element) {
  return is_one_of<SPRAT_NF4, SPRAT_FP4>(element);
}
SPRAT_INLINE constexpr bool is_half(int element) {
  return element == SPRAT_FP16 || element == SPRAT_BF16;
}
SPRAT_INLINE constexpr bool is_fp8(int element) {
  return element == SPRAT_E4M3 || element == SPRAT_E5M2;
}

// A sign, then these.
struct FloatFields {
  int exponent, mantissa;

  SPRAT_INLINE constexpr int bias() const { return (1 << (exponent - 1)) - 1; }
};

// Zeros for what is not a float.
SPRAT_INLINE constexpr FloatFields fields_of(int element) {
  switch (element) {
    case SPRAT_FP32:
      return {8, 23};
    case SPRAT_FP16:
      return {5, 10};
    case SPRAT_BF16:
      return {8, 7};
    case SPRAT_E4M3:
      return {4, 3};
    case SPRAT_E5M2:
      return {5, 2};
    case SPRAT_E3M2:
      return {3, 2};
    case SPRAT_E2M3:
      return {2, 3};
    case SPRAT_E2M2:
      return {2, 2};
    case SPRAT_E3M1:
      return {3, 1};
    case SPRAT_E2M1:
      return {2, 1};
    default:
      return {0, 0};
  }
}

SPRAT_INLINE constexpr int bits_of(int element) {
  return 2 * is_one_of<SPRAT_INT2>(element) + 3 * is_one_of<SPRAT_INT3>(element) +
         4 * is_one_of<SPRAT_INT4, SPRAT_E2M1, SPRAT_NF4, SPRAT_FP4>(element) +
         5 * is_one_of<SPRAT_E2M2, SPRAT_E3M1>(element) +
         6 * is_one_of<SPRAT_E3M2, SPRAT_E2M3>(element) +
         8 * is_one_of<SPRAT_INT8, SPRAT_E4M3, SPRAT_E5M2, SPRAT_E8M0>(element) +
         16 * is_one_of<SPRAT_FP16, SPRAT_BF16>(element) + 32 * is_one_of<SPRAT_FP32>(element);
}

// Of the elements that activations are rounded to.
SPRAT_INLINE constexpr float largest_of(int element) {
  if (is_integer(element)) return element == SPRAT_INT4 ? 7 : 127;
  return element == SPRAT_E2M1 ? 6 : element == SPRAT_E4M3 ? 448 : 57344;
}

// The bits of the largest magnitude. As integers, those rank NaN highest.
template <int Count>
SPRAT_INLINE uint32_t largest_bits(const float* values) {
  int32_t largest = 0;
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; ++at) {
    largest = at_least(largest, bits_as<int32_t>(values[at]) & 0x7fffffff);
  }
  return largest;
}

// The code of an integer weight that means zero, unless a zero point says otherwise.
SPRAT_INLINE constexpr uint32_t midpoint(int bits) { return 1u << (bits - 1); }

// Decodes a finite narrow float whose sign is bit 31 of `word`; bits below it are ignored. `Words`
// and `Floats` are scalars or vectors. No fp32 subnormal arises, which a CPU would be slow on.
template <class Floats, class Words>
SPRAT_INLINE Floats narrow_to_float(Words word, FloatFields fields) {
  const uint32_t mask = ((1u << (fields.exponent + fields.mantissa)) - 1) << (23 - fields.mantissa);
  const uint32_t rebias = uint32_t(127 - fields.bias()) << 23;
  const Floats normal = bits_as<Floats>((word >> (8 - fields.exponent) & mask) + rebias);
  // Less than `normal` exactly when the exponent's field is zero.
  const Floats subnormal = 2 * normal - bits_as<float>(rebias + (1 << 23));
  const Words magnitude = bits_as<Words>(subnormal < normal ? subnormal : normal);
  return bits_as<Floats>(magnitude | (word & 0x80000000));
}

// The same in half the instructions, for a processor that is not slowed by subnormals.
template <class Floats, class Ints, class Words>
SPRAT_INLINE Floats narrow_through_subnormals(Words word, FloatFields fields) {
  const uint32_t mask = ((1u << (fields.exponent + fields.mantissa)) - 1) << (23 - fields.mantissa);
  const Words placed = Words(Ints(word) >> (8 - fields.exponent)) & (0x80000000 | mask);
  return bits_as<Floats>(placed) * bits_as<float>(uint32_t(254 - fields.bias()) << 23);
}

// To nearest, ties to even, in the low byte. Floats next to the constant are whole numbers. The
// addition must not be fused with a multiply before it, as the reference rounds twice.
SPRAT_INLINE uint32_t float_to_int8(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(__fadd_rn(value, 0x1.8p23f));
#else
  return bits_as<uint32_t>(value + 0x1.8p23f);
#endif
}

// To nearest, ties to even, for a value that rounds to a finite code.
SPRAT_INLINE uint32_t float_to_narrow(float value, FloatFields fields) {
  const int dropped = 23 - fields.mantissa;
  const uint32_t rebias = uint32_t(127 - fields.bias()) << 23;
  const uint32_t sign = bits_as<uint32_t>(value) >> 31 << (fields.exponent + fields.mantissa);
  const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7fffffff;
  // Floats next to this one are spaced as the subnormals are, so an addition does the rounding.
  const uint32_t spacer = rebias + ((dropped + 1) << 23);
  const uint32_t subnormal =
      bits_as<uint32_t>(bits_as<float>(magnitude) + bits_as<float>(spacer)) - spacer;
  const uint32_t half = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  const uint32_t normal = (magnitude - rebias + half) >> dropped;
  return sign | (magnitude < rebias + (1 << 23) ? subnormal : normal);
}

// The value of that code, for a size that is not negative.
SPRAT_INLINE float round_to_narrow(float size, FloatFields fields) {
  const uint32_t smallest_normal = uint32_t(128 - fields.bias()) << 23;
  const uint32_t binade = at_least(bits_as<uint32_t>(size) & 0x7f800000, smallest_normal);
  const float spacer = bits_as<float>(binade + ((23 - fields.mantissa) << 23));
  return size + spacer - spacer;
}

}  // namespace sprat
