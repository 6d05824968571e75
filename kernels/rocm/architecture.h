// The matrix instructions, and all else that differs between gfx90a, gfx942 and gfx950.
//
// An atom multiplies 16 channels (operand A) by 16 tokens (B). Lane l has row l % 16 of each, and
// the same few inputs of both, so which inputs those are is the caller's business. Its four
// accumulators are of channels l / 16 * 4 onwards, for token l % 16.
#pragma once

#include "numeric/decoders.h"
#include "rocm/hip.h"

// The host's pass over the source runs none of this, and sees gfx90a.
#if defined(__gfx942__) || defined(__gfx950__)
#define SPRAT_HAS_SMFMAC_AND_FP8 1
#endif

namespace sprat::rocm {

// gfx942's FP8 is FNUZ: the same bits mean half as much as in OCP's, and those of -0 mean NaN.
#ifdef __gfx942__
constexpr bool kFp8IsFnuz = true;
#else
constexpr bool kFp8IsFnuz = false;
#endif

template <class Scalar, int Count>
using Vector = typename VectorOf<Scalar, Count>::type;

// Two floats that the type holds exactly.
template <int Half>
SPRAT_DEVICE uint32_t exact_pair(float low, float high) {
  if constexpr (Half == SPRAT_FP16) return bits_as<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
  return bits_as<uint32_t>(low) >> 16 | (bits_as<uint32_t>(high) & 0xffff0000);
}

template <int Weight, int Input, bool Sparse>
class Atom {
 public:
  using Accumulator = std::conditional_t<is_integer(Input), int32_t, float>;
  using Accumulators = Vector<Accumulator, 4>;
  static constexpr bool kSparse = Sparse;
  static constexpr int kInputBytes = bits_of(Input) / 8;
  // A lane's inputs in one multiply are this many rows of eight.
  static constexpr int kRows = Sparse && kInputBytes == 1 ? 2 : 1;
  static constexpr int kInputWords = 2 * kRows * kInputBytes, kWeightWords = kInputWords >> Sparse;
  static constexpr float kAccumulatorFactor = is_fp8(Input) && kFp8IsFnuz ? 4 : 1;

  // Every word of both operands must come through this.
  SPRAT_DEVICE static uint32_t prepared(uint32_t word) {
    if constexpr (!is_fp8(Input) || !kFp8IsFnuz) return word;
    return word & (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | 0x7f7f7f7f);
  }

  // `positions` has a nibble for each four inputs, as they are stored.
  SPRAT_DEVICE static Accumulators multiply(Accumulators accumulators, const uint32_t* a,
                                            const uint32_t* b, uint32_t positions) {
    if constexpr (Sparse) {
      return sparse(accumulators, a, b, positions);
    } else if constexpr (is_half(Input)) {
      return eight_bytes(eight_bytes(accumulators, a, b), a + 2, b + 2);
    } else {
      return eight_bytes(accumulators, a, b);
    }
  }

 private:
  template <int, int, bool>
  friend class Atom;

  template <class Scalar, int Count>
  SPRAT_DEVICE static Vector<Scalar, Count> as(const uint32_t* words) {
    return load_vector<Vector<Scalar, Count>>(words);
  }

  SPRAT_DEVICE static Accumulators eight_bytes(Accumulators accumulators, const uint32_t* a,
                                               const uint32_t* b) {
    if constexpr (Input == SPRAT_FP16) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(as<_Float16, 4>(a), as<_Float16, 4>(b),
                                                   accumulators, 0, 0, 0);
    } else if constexpr (Input == SPRAT_BF16) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as<short, 4>(a), as<short, 4>(b),
                                                       accumulators, 0, 0, 0);
    } else {
      return bytes(accumulators, a, b);
    }
  }

#ifdef SPRAT_HAS_SMFMAC_AND_FP8
  // clang-format off
#define SPRAT_FOR_BYTES(integers, floats, ...)                                       \
  if constexpr (is_integer(Input)) return integers(__VA_ARGS__);                     \
  else if constexpr (Weight == SPRAT_E4M3 && Input == SPRAT_E4M3) return floats##_fp8_fp8(__VA_ARGS__); \
  else if constexpr (Weight == SPRAT_E4M3) return floats##_fp8_bf8(__VA_ARGS__);     \
  else if constexpr (Input == SPRAT_E4M3) return floats##_bf8_fp8(__VA_ARGS__);      \
  else return floats##_bf8_bf8(__VA_ARGS__)
  // clang-format on

  SPRAT_DEVICE static Accumulators bytes(Accumulators accumulators, const uint32_t* a,
                                         const uint32_t* b) {
    SPRAT_FOR_BYTES(__builtin_amdgcn_mfma_i32_16x16x32_i8, __builtin_amdgcn_mfma_f32_16x16x32,
                    load_vector<int64_t>(a), load_vector<int64_t>(b), accumulators, 0, 0, 0);
  }

  SPRAT_DEVICE static Accumulators sparse(Accumulators accumulators, const uint32_t* a,
                                          const uint32_t* b, uint32_t positions) {
    if constexpr (Input == SPRAT_FP16) {
      return __builtin_amdgcn_smfmac_f32_16x16x32_f16(as<_Float16, 4>(a), as<_Float16, 8>(b),
                                                      accumulators, positions, 0, 0);
    } else if constexpr (Input == SPRAT_BF16) {
      return __builtin_amdgcn_smfmac_f32_16x16x32_bf16(as<short, 4>(a), as<short, 8>(b),
                                                       accumulators, positions, 0, 0);
    } else {
      SPRAT_FOR_BYTES(__builtin_amdgcn_smfmac_i32_16x16x64_i8, __builtin_amdgcn_smfmac_f32_16x16x64,
                      as<int, 2>(a), as<int, 4>(b), accumulators, positions, 0, 0);
    }
  }
#undef SPRAT_FOR_BYTES

#else
  // FP8 is widened to bf16, because this multiplier takes fp16's subnormals as zero.
  SPRAT_DEVICE static Accumulators bytes(Accumulators accumulators, const uint32_t* a,
                                         const uint32_t* b) {
    SPRAT_UNROLL_ON_GPU for (int word = 0; word < 2; ++word) {
      if constexpr (is_integer(Input)) {
        accumulators =
            __builtin_amdgcn_mfma_i32_16x16x16i8(a[word], b[word], accumulators, 0, 0, 0);
      } else {
        const uint32_t weights[] = {widened<Weight>(a[word], 0), widened<Weight>(a[word], 1)};
        const uint32_t inputs[] = {widened<Input>(b[word], 0), widened<Input>(b[word], 1)};
        accumulators =
            Atom<SPRAT_BF16, SPRAT_BF16, false>::eight_bytes(accumulators, weights, inputs);
      }
    }
    return accumulators;
  }

  template <int Element>
  SPRAT_DEVICE static uint32_t widened(uint32_t bytes, int pair) {
    const auto value = [&](int byte) {
      return narrow_through_subnormals<float, int32_t>(bytes << (24 - 8 * byte),
                                                       fields_of(Element));
    };
    return exact_pair<SPRAT_BF16>(value(2 * pair), value(2 * pair + 1));
  }

  // The weights are spread out among zeros.
  SPRAT_DEVICE static Accumulators sparse(Accumulators accumulators, const uint32_t* a,
                                          const uint32_t* b, uint32_t positions) {
    constexpr int kBits = 8 * kInputBytes, kWordCodes = 32 / kBits;
    using Quad = std::conditional_t<kBits == 8, uint32_t, uint64_t>;
    Quad quads[2 * kRows] = {};
    SPRAT_UNROLL_ON_GPU for (int kept = 0; kept < 4 * kRows; ++kept) {
      const Quad code = a[kept / kWordCodes] >> kept % kWordCodes * kBits & ((1 << kBits) - 1);
      quads[kept / 2] |= code << (positions >> 2 * kept & 3) * kBits;
    }
    uint32_t dense[4];
    __builtin_memcpy(dense, quads, sizeof dense);
    return eight_bytes(eight_bytes(accumulators, dense, b), dense + 2, b + 2);
  }
#endif
};

}  // namespace sprat::rocm
