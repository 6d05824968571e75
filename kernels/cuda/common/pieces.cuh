// Reading x eight inputs at a time, whatever its alignment.
#pragma once

#include "cuda/common/halves.cuh"
#include "numeric/microscaling.h"

namespace sprat::cuda {

constexpr int kPieceInputs = 8;

inline bool has_aligned_pieces(const void* x, int64_t stride, int64_t k) {
  return reinterpret_cast<uintptr_t>(x) % 16 == 0 && (stride | k) % kPieceInputs == 0;
}

// If not `Aligned`, it may run past the end of the token, and is zeros there.
template <bool Aligned>
SPRAT_DEVICE uint4 load_piece(const uint16_t* x, int64_t first, int64_t k) {
  if constexpr (Aligned) return *reinterpret_cast<const uint4*>(x + first);
  uint32_t pairs[kPieceInputs / 2] = {};
#pragma unroll
  for (int at = 0; at < kPieceInputs; ++at) {
    if (first + at < k) pairs[at / 2] |= uint32_t{x[first + at]} << at % 2 * 16;
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Of the magnitudes in the low halves, and of those in the high halves.
SPRAT_DEVICE uint32_t largest_pair(uint4 piece, uint32_t so_far = 0) {
#pragma unroll
  for (int at = 0; at < 4; ++at) so_far = __vmaxu2(so_far, word_of(piece, at) & 0x7fff7fff);
  return so_far;
}

// The bits of the greater as fp32.
SPRAT_DEVICE uint32_t larger_of_pair(uint32_t sizes, int element) {
  return __float_as_uint(widen(max(sizes & 0xffff, sizes >> 16), element).x);
}

// The same, of this many neighbouring lanes' pieces. The whole warp must call this.
template <int Lanes>
SPRAT_DEVICE uint32_t largest_in_lanes(uint4 piece, int element, uint32_t so_far = 0) {
  uint32_t largest = larger_of_pair(largest_pair(piece, so_far), element);
#pragma unroll
  for (int reach = 1; reach < Lanes; reach *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, reach));
  }
  return largest;
}

SPRAT_DEVICE MxBlock block_of_piece(uint4 piece, int x_element, int code_element) {
  return {largest_in_lanes<kMxBlock / kPieceInputs>(piece, x_element), code_element};
}

}  // namespace sprat::cuda
