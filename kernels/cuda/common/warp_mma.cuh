// The tensor-core multiply of one warp, and the loads of its operands from shared memory.
#pragma once

#include "cuda/common/atom.h"
#include "cuda/common/halves.cuh"
#include "cuda/common/layout.h"
#include "cuda/common/sparse_mma.cuh"

namespace sprat::cuda {

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
SPRAT_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

template <class Decoder>
SPRAT_DEVICE void load_lane_words(typename Decoder::LaneWords& to, const uint8_t* fragment,
                                  int lane) {
  constexpr ChunkShape kChunk{Decoder::kWords, Decoder::kInputScales};
#pragma unroll
  for (int word = 0; word < Decoder::kWords; ++word) {
    const int width = kChunk.plane_words(word);
    if (word % width != 0) continue;
    const uint8_t* from = fragment + 4 * (word * kWarpThreads + lane * width);
    uint4 plane;
    if constexpr (kChunk.in_matrices) {
      uint32_t four[4];
      load_matrices(four, fragment + 4 * kChunk.word_index(word + lane / 8, lane % 8 * 4));
      plane = {four[0], four[1], four[2], four[3]};
    } else if (width == 4) {
      plane = *reinterpret_cast<const uint4*>(from);
    } else if (width == 2) {
      const uint2 two = *reinterpret_cast<const uint2*>(from);
      plane.x = two.x, plane.y = two.y;
    } else {
      plane.x = *reinterpret_cast<const uint32_t*>(from);
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      if (at < width) to[word + at] = word_of(plane, at);
    }
  }
}

// clang-format off
#define SPRAT_MMA(kind, sum)                                                                  \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(accumulators[0]), sum(accumulators[1]), sum(accumulators[2]), sum(accumulators[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
// clang-format on

template <int Element>
SPRAT_DEVICE void multiply_halves(float* accumulators, const uint32_t (&a)[4], const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Element == SPRAT_BF16) {
    SPRAT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    SPRAT_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
#else
  static_assert(Element == SPRAT_FP16);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

SPRAT_DEVICE void multiply_int8(int32_t* accumulators, const uint32_t (&a)[4], const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
  SPRAT_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else
#pragma unroll
  for (int reg = 0; reg < 4; ++reg) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(accumulators[reg % 2 * 2]), "+r"(accumulators[reg % 2 * 2 + 1])
        : "r"(a[reg]), "r"(b[reg / 2]));
  }
#endif
}

// x is a value a byte. Its two steps are merged as the weights' are, which leaves the sum alone.
template <int Element>  // A template, because only 8.x may see the instruction.
SPRAT_DEVICE void multiply_int4(int32_t* accumulators, const uint32_t (&a)[4], const uint32_t* x) {
  const uint32_t b[] = {select_bits(0x0f0f0f0f, x[0], x[2] << 4),
                        select_bits(0x0f0f0f0f, x[1], x[3] << 4)};
  SPRAT_MMA("m16n8k64.row.col.s32.s4.s4.s32", "+r");
}

template <int Weight, int Input>
SPRAT_DEVICE void multiply_fp8(float* accumulators, const uint32_t (&a)[4], const uint32_t* b) {
#if SPRAT_HAS_FP8_MMA
  if constexpr (Weight == SPRAT_E4M3 && Input == SPRAT_E4M3) {
    SPRAT_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (Weight == SPRAT_E4M3) {
    SPRAT_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f");
  } else if constexpr (Input == SPRAT_E4M3) {
    SPRAT_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f");
  } else {
    SPRAT_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
  }
#else
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const uint32_t weights[] = {widen_fp8<Weight>(a[0], pair), widen_fp8<Weight>(a[1], pair),
                                widen_fp8<Weight>(a[2], pair), widen_fp8<Weight>(a[3], pair)};
    const uint32_t x[] = {widen_fp8<Input>(b[0], pair), widen_fp8<Input>(b[1], pair)};
    multiply_halves<SPRAT_FP16>(accumulators, weights, x);
  }
#endif
}

#undef SPRAT_MMA

// FP8 units may keep only some 14 bits of a sum, so they must not be given a long one.
template <class Atom>
SPRAT_DEVICE constexpr bool has_short_accumulators() {
#if SPRAT_HAS_FP8_MMA
  return is_fp8(Atom::kInput);
#else
  return false;
#endif
}

// accumulators[16 x 8] += weights[16 x inputs] x[inputs x 8], as step `step` of a chunk.
template <class Atom>
SPRAT_DEVICE void warp_multiply_add(typename Atom::Accumulator* accumulators,
                                    const typename Atom::Operand& weights, const uint32_t* x,
                                    int step) {
  if constexpr (Atom::kSparse) {
    if (step == 0) {
      multiply_sparse<Atom::kWeight, Atom::kInput, 0>(accumulators, weights, x);
    } else if constexpr (is_half(Atom::kInput)) {
      multiply_sparse<Atom::kWeight, Atom::kInput, 1>(accumulators, weights, x);
    }
  } else if constexpr (is_half(Atom::kInput)) {
    multiply_halves<Atom::kInput>(accumulators, weights, x);
  } else if constexpr (is_fp8(Atom::kInput)) {
    multiply_fp8<Atom::kWeight, Atom::kInput>(accumulators, weights, x);
  } else if constexpr (Atom::kInput == SPRAT_INT8) {
    multiply_int8(accumulators, weights, x);
  } else {
    multiply_int4<Atom::kInput>(accumulators, weights, x);
  }
}

}  // namespace sprat::cuda
