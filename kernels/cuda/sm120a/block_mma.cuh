// The block-scaled mma.sync of 12.x.
#pragma once

#include "cuda/common/device.h"
#include "cuda/common/ptx.cuh"
#include "numeric/microscaling.h"

namespace sprat::cuda::blackwell {

inline std::string probe_block_mma(int device) {
  require_family(device, 12);
  return "block-scaled mma.sync";
}

// clang-format off
#define SPRAT_BLOCK_MMA(kind)                                                                  \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "               \
      "{%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"                                            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))

// sums[16 x 8] += a[16 x 32 bytes] b[8 x 32 bytes]^T. The blocks' scales are the lowest bytes of a
// word: for a, those of row lane / 4 + lane % 2 * 8, and for b of row lane / 4.
template <int Element, int Block>
SPRAT_DEVICE void multiply_blocks(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b,
                                  uint32_t a_scales, uint32_t b_scales) {
  if constexpr (Element == SPRAT_E4M3) {
    SPRAT_BLOCK_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0");
  } else if constexpr (Block == kMxBlock) {
    SPRAT_BLOCK_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0");
  } else {
    SPRAT_BLOCK_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  }
}
#undef SPRAT_BLOCK_MMA
// clang-format on

}  // namespace sprat::cuda::blackwell
