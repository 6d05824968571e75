// The builtins of the architecture whose macro is defined, and no others. They follow AMD's
// layouts, and share no number conversion with the kernels.
//
// With r = lane % 16 and g = lane / 16, a lane has A[r] and B[r] for the g-th quarter of the
// inputs, and its sum e is D[4g + e][r]. In a sparse A, a lane's value e is for its own input 4 (e
// / 2) + (indices >> 2e & 3).
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "waves.h"

namespace emulator {

enum Number { kFp16, kBf16, kInt8, kFp8, kBf8 };

#ifdef __gfx90a__
constexpr bool kFlushesSubnormals = true;
#else
constexpr bool kFlushesSubnormals = false;
#endif
#ifdef __gfx942__
constexpr bool kFnuz = true;
#else
constexpr bool kFnuz = false;
#endif

inline float value_of(Number number, int code) {
  if (number == kInt8) return int8_t(code);
  const bool narrow = number == kFp8 || number == kBf8;
  const int exponent_bits = number == kBf16 ? 8 : number == kFp8 ? 4 : 5;
  const int mantissa_bits = (narrow ? 7 : 15) - exponent_bits, top = (1 << exponent_bits) - 1;
  const int exponent = code >> mantissa_bits & top, mantissa = code & ((1 << mantissa_bits) - 1);
  const float sign = code >> (exponent_bits + mantissa_bits) ? -1 : 1;
  if (narrow && kFnuz) {
    if (code == 0x80) return NAN;
  } else if (exponent == top && (number != kFp8 || mantissa == 7)) {
    return mantissa ? NAN : sign * INFINITY;
  }
  if (exponent == 0 && kFlushesSubnormals) return sign * 0;
  const int bias = top / 2 + (narrow && kFnuz), hidden = exponent ? 1 << mantissa_bits : 0;
  return sign * std::ldexp(float(hidden + mantissa), std::max(exponent, 1) - bias - mantissa_bits);
}

template <Number kNumber>
using Code = std::conditional_t<kNumber == kFp16 || kNumber == kBf16, uint16_t, uint8_t>;

template <Number kNumber>
const auto kValues = [] {
  std::array<float, 1 << 8 * sizeof(Code<kNumber>)> values;
  for (size_t code = 0; code < values.size(); ++code) values[code] = value_of(kNumber, code);
  return values;
}();

template <Number kNumber, class Register>
auto values_in(Register operand) {
  constexpr int kCount = sizeof operand / sizeof(Code<kNumber>);
  const auto codes = std::bit_cast<std::array<Code<kNumber>, kCount>>(operand);
  std::array<float, kCount> values;
  for (int at = 0; at < kCount; ++at) values[at] = kValues<kNumber>[codes[at]];
  return values;
}

template <Number kA, Number kB, class A, class B, class Accumulators>
Accumulators multiply(A a, B b, Accumulators accumulators, int indices) {
  struct Operands {
    decltype(values_in<kA>(A{})) a;
    decltype(values_in<kB>(B{})) b;
    int indices;
  };
  // A lane may give its next operands while others still read these, so there are two sets.
  thread_local Operands sets[2][kThreads];
  const int thread = thread_index(), lane = thread % kLanes;
  Operands* const wave = sets[turn_of_wave()] + thread - lane;
  wave[lane] = {values_in<kA>(a), values_in<kB>(b), indices};
  sync_wave();
  float products[4] = {};  // Exact for integers, of which each has at most 64.
  for (int quarter = 0; quarter < kLanes; quarter += 16) {
    const Operands *rows = wave + quarter + lane / 16 * 4, &column = wave[quarter + lane % 16];
#pragma GCC unroll 32
    for (size_t index = 0; index < 4 * column.a.size(); ++index) {
      const int e = index % 4, at = index / 4;
      const int input = sizeof a == sizeof b ? at : at / 2 * 4 + (rows[e].indices >> 2 * at & 3);
      products[e] += rows[e].a[at] * column.b[input];
    }
  }
  using Accumulator = std::remove_reference_t<decltype(accumulators[0])>;
  for (int e = 0; e < 4; ++e) accumulators[e] += static_cast<Accumulator>(products[e]);
  return accumulators;
}

// clang checks the types of the operands in a real build. This checks their sizes.
#define DENSE(name, bytes, a_number, b_number)                                                \
  auto __builtin_amdgcn_mfma_##name(auto a, auto b, auto accumulators, int, int, int) {       \
    static_assert(sizeof a == bytes && sizeof b == bytes);                                    \
    return emulator::multiply<emulator::a_number, emulator::b_number>(a, b, accumulators, 0); \
  }
#define SPARSE(name, a_number, b_number)                                                          \
  auto __builtin_amdgcn_smfmac_##name(auto a, auto b, auto accumulators, int indices, int, int) { \
    static_assert(sizeof a == 8 && sizeof b == 16);                                               \
    return emulator::multiply<emulator::a_number, emulator::b_number>(a, b, accumulators,         \
                                                                      indices);                   \
  }

}  // namespace emulator

DENSE(f32_16x16x16f16, 8, kFp16, kFp16)
DENSE(f32_16x16x16bf16_1k, 8, kBf16, kBf16)
#ifdef __gfx90a__
DENSE(i32_16x16x16i8, 4, kInt8, kInt8)
#else
DENSE(i32_16x16x32_i8, 8, kInt8, kInt8)
DENSE(f32_16x16x32_fp8_fp8, 8, kFp8, kFp8)
DENSE(f32_16x16x32_fp8_bf8, 8, kFp8, kBf8)
DENSE(f32_16x16x32_bf8_fp8, 8, kBf8, kFp8)
DENSE(f32_16x16x32_bf8_bf8, 8, kBf8, kBf8)
SPARSE(f32_16x16x32_f16, kFp16, kFp16)
SPARSE(f32_16x16x32_bf16, kBf16, kBf16)
SPARSE(i32_16x16x64_i8, kInt8, kInt8)
SPARSE(f32_16x16x64_fp8_fp8, kFp8, kFp8)
SPARSE(f32_16x16x64_fp8_bf8, kFp8, kBf8)
SPARSE(f32_16x16x64_bf8_fp8, kBf8, kFp8)
SPARSE(f32_16x16x64_bf8_bf8, kBf8, kBf8)
#endif
#undef DENSE
#undef SPARSE

// Towards zero.
inline uint32_t __builtin_amdgcn_cvt_pkrtz(float low, float high) {
  const auto truncated = [](float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    const uint32_t normal = std::min((size >> 13) - (112 << 10), 0x7bffu);
    const uint32_t magnitude = size < 113 << 23 ? uint32_t(std::fabs(value) * 0x1p24f) : normal;
    return (bits >> 16 & 0x8000) | magnitude;
  };
  return truncated(low) | truncated(high) << 16;
}
