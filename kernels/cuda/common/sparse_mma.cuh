// The sparse tensor-core multiply of one warp, from 8.0 on.
#pragma once

#include "cuda/common/atom.h"
#include "cuda/common/halves.cuh"

namespace sprat::cuda {

// Not volatile, so that the compiler can share one between the multiplies that need it.
SPRAT_DEVICE uint32_t from_lane_of_quad(uint32_t value, int lane) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, 0xffffffff;" : "+r"(value) : "r"(lane));
  return value;
}

// clang-format off
#define SPRAT_SPARSE_MMA(kind, sum)                                                      \
  asm("mma.sp::ordered_metadata.sync.aligned." kind                                      \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : sum(accumulators[0]), sum(accumulators[1]), sum(accumulators[2]), sum(accumulators[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), \
        "r"(a[4]), "n"(Step))
// clang-format on

// `Step` is the multiply's place in its chunk, which says whose positions it reads.
template <int Weight, int Input, int Step, class Accumulator>
SPRAT_DEVICE void multiply_sparse(Accumulator* accumulators, const uint32_t (&a)[5],
                                  const uint32_t* b) {
  if constexpr (!is_fp8(Input)) {
    if constexpr (Input == SPRAT_BF16) {
      SPRAT_SPARSE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "+f");
    } else if constexpr (Input == SPRAT_FP16) {
      SPRAT_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "+f");
    } else {
      SPRAT_SPARSE_MMA("m16n8k64.row.col.s32.s8.s8.s32", "+r");
    }
  } else {
#if SPRAT_HAS_FP8_MMA
    if constexpr (Weight == SPRAT_E4M3 && Input == SPRAT_E4M3) {
      SPRAT_SPARSE_MMA("m16n8k64.row.col.f32.e4m3.e4m3.f32", "+f");
    } else if constexpr (Weight == SPRAT_E4M3) {
      SPRAT_SPARSE_MMA("m16n8k64.row.col.f32.e4m3.e5m2.f32", "+f");
    } else if constexpr (Input == SPRAT_E4M3) {
      SPRAT_SPARSE_MMA("m16n8k64.row.col.f32.e5m2.e4m3.f32", "+f");
    } else {
      SPRAT_SPARSE_MMA("m16n8k64.row.col.f32.e5m2.e5m2.f32", "+f");
    }
#else
    // In fp16: one multiply for the even quads and one for the odd. A lane has the right weights
    // for both, but must fetch its inputs and positions from its neighbours.
    const int lane = threadIdx.x % 4;
    const uint32_t rows[] = {from_lane_of_quad(a[4], lane % 2 * 2),
                             from_lane_of_quad(a[4], lane % 2 * 2 + 1)};
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      uint32_t weights[5], x[4], nibbles[2];
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) {
        weights[reg] = widen_fp8<Weight>(a[reg], odd);
        x[reg] = widen_fp8<Input>(from_lane_of_quad(b[reg], lane / 2 * 2 + odd), lane % 2);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        nibbles[row] = select_bits(0x000f000f, rows[row] >> 4 * odd, rows[row] >> (4 + 4 * odd));
      }
      weights[4] = __byte_perm(nibbles[0], nibbles[1], 0x6420);
      multiply_sparse<SPRAT_FP16, SPRAT_FP16, 0>(accumulators, weights, x);
    }
#endif
  }
}

#undef SPRAT_SPARSE_MMA

}  // namespace sprat::cuda
