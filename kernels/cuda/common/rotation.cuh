// The block Hadamard rotation of inputs, by butterflies in the order of formats/rotation.py.
#pragma once

#include "cuda/common/pieces.cuh"

namespace sprat::cuda {

// The rest of the piece's block is in the neighbouring lanes. The whole warp must call this.
SPRAT_DEVICE uint4 rotated(uint4 piece, int first, const SpratActivations& job) {
  const int width = job.rotation.width, element = job.x_element;
  const uint2 signs = *reinterpret_cast<const uint2*>(job.rotation.signs + (first & width - 1));
  const uint32_t size = bits_as<uint32_t>(width == 64 ? 0.125f : 0.25f);
  float values[kPieceInputs];
#pragma unroll
  for (int at = 0; at < kPieceInputs; ++at) {
    const float2 pair = widen(word_of(piece, at / 2), element);
    const uint32_t sign = (at < 4 ? signs.x : signs.y) << (3 - at % 4) * 8 & 0x80000000;
    values[at] = __fmul_rn(at % 2 ? pair.y : pair.x, bits_as<float>(size | sign));
  }
#pragma unroll
  for (int reach = 1; reach < kPieceInputs; reach *= 2) {
#pragma unroll
    for (int at = 0; at < kPieceInputs; ++at) {
      if (at & reach) continue;
      const float even = values[at], odd = values[at + reach];
      values[at] = even + odd, values[at + reach] = even - odd;
    }
  }
#pragma unroll 1
  for (int reach = 1; reach < width / kPieceInputs; reach *= 2) {
    const float side = threadIdx.x & reach ? -1 : 1;
#pragma unroll
    for (float& value : values) value = side * value + __shfl_xor_sync(~0u, value, reach);
  }
  if (first >= (job.k & -width)) return piece;
  return {round_pair({values[0], values[1]}, element), round_pair({values[2], values[3]}, element),
          round_pair({values[4], values[5]}, element), round_pair({values[6], values[7]}, element)};
}

}  // namespace sprat::cuda
