// An MX or NVFP4 matrix as Blackwell's tensor cores read it. Weights are packed so, and x is
// quantized to it.
//
// Rows of codes, with zeros up to a multiple of 128 inputs, are followed by the blocks' scales.
// Those lie in tiles of 128 rows by 4 blocks, which go along K first. NVFP4's row scales come last.
#pragma once

#include "numeric/elements.h"

namespace sprat::cuda::blackwell {

struct BlockMatrix {
  static constexpr int kTileRows = 128, kTileBlocks = 4, kInputMultiple = 128;
  // A row of y must be a multiple of 16 bytes.
  static constexpr int kChannelMultiple = 8;

  int rows, inputs, block_inputs, blocks, element;
  bool has_row_scales;

  SPRAT_INLINE BlockMatrix(int64_t its_rows, int64_t k, const SpratQuant& quant)
      : rows(its_rows),
        inputs(round_up(k, kInputMultiple)),
        block_inputs(quant.group_scale.group_k),
        blocks(inputs / block_inputs),
        element(quant.element),
        has_row_scales(quant.row_scale.element) {}
  SPRAT_INLINE explicit BlockMatrix(const SpratWeight& weight)
      : BlockMatrix(round_up(weight.n, kChannelMultiple), weight.k, weight.quant) {}

  SPRAT_INLINE int block_bytes() const { return block_inputs * bits_of(element) / 8; }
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

  SPRAT_INLINE int64_t row_scales_offset() const {
    return scales_offset() + round_up(int64_t{rows}, kTileRows) * blocks;
  }
  SPRAT_INLINE float row_scale(const uint8_t* data, int64_t row) const {
    return has_row_scales ? reinterpret_cast<const float*>(data + row_scales_offset())[row] : 1;
  }
  SPRAT_INLINE int64_t bytes() const {
    return row_scales_offset() + int64_t{4} * has_row_scales * rows;
  }
};

}  // namespace sprat::cuda::blackwell
