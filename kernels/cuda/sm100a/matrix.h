// An MX matrix as Blackwell's tensor cores read it. Weights are packed so, and x is quantized to
// it.
//
// Rows of codes, with zeros up to a multiple of 128 inputs, are followed by the scales. Those lie
// in tiles of 128 rows by 4 blocks, which go along K first.
#pragma once

#include "numeric/microscaling.h"

namespace sprat::cuda::sm100a {

struct MxMatrix {
  static constexpr int kTileRows = 128, kTileBlocks = 4;
  // A row of y must be a multiple of 16 bytes.
  static constexpr int kChannelMultiple = 8;

  int rows, blocks, element;

  SPRAT_INLINE MxMatrix(int64_t its_rows, int64_t k, int its_element)
      : rows(its_rows),
        blocks(round_up(ceil_div(k, kMxBlock), kTileBlocks)),
        element(its_element) {}
  SPRAT_INLINE explicit MxMatrix(const SpratWeight& weight)
      : MxMatrix(round_up(weight.n, kChannelMultiple), weight.k, weight.quant.element) {}

  SPRAT_INLINE int block_bytes() const { return kMxBlock * bits_of(element) / 8; }
  SPRAT_INLINE int64_t code_offset(int64_t row, int block) const {
    return (row * blocks + block) * block_bytes();
  }

  SPRAT_INLINE int64_t scales_offset() const { return code_offset(rows, 0); }
  // Within a tile, rows that are 32 apart are neighbours.
  SPRAT_INLINE int64_t scale_index(int64_t row, int block) const {
    const int64_t tile = row / kTileRows * (blocks / kTileBlocks) + block / kTileBlocks;
    const int slot = row % 32 * (kTileRows / 32) + row % kTileRows / 32;
    return (tile * kTileRows + slot) * kTileBlocks + block % kTileBlocks;
  }

  SPRAT_INLINE int64_t bytes() const {
    return scales_offset() + round_up(int64_t{rows}, kTileRows) * blocks;
  }
};

}  // namespace sprat::cuda::sm100a
