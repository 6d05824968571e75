// The arguments of a GEMM kernel, and the order of its tiles.
#pragma once

#include <algorithm>

#include "cuda/common/layout.h"

namespace sprat::cuda {

struct Gemm {
  Layout layout;
  const uint8_t* packed;
  const float* channel_scales;
  const uint8_t* x;  // Rows are 16-byte aligned, and zero from their end to a multiple of 16 bytes.
  int64_t x_row_bytes;
  uint16_t* y;
  SpratEpilogue epilogue;
  int m, n, k;
  int element, input_element;  // Of the weight, and of x as it lies.
  Scaling scaling;
  int group_shift;  // input >> group_shift is the group.
  bool sparse, zero_point;
  bool bf16;            // Of y.
  bool foreign_scales;  // The scales are of the other 16-bit type.

  explicit Gemm(const SpratProblem& problem)
      : layout(problem.weight),
        packed(static_cast<const uint8_t*>(problem.packed)),
        channel_scales(reinterpret_cast<const float*>(packed + layout.channel_scales_offset())),
        x(static_cast<const uint8_t*>(problem.x)),
        x_row_bytes(problem.x_stride * (problem.weight.input_element ? 1 : 2)),
        y(static_cast<uint16_t*>(problem.y)),
        epilogue(problem.epilogue),
        m(problem.m),
        n(problem.weight.n),
        k(problem.weight.k),
        element(problem.weight.element),
        input_element(problem.weight.input_element ? problem.weight.input_element
                                                   : problem.element),
        scaling(scaling_of(problem.weight)),
        group_shift(problem.weight.group_size ? __builtin_ctz(problem.weight.group_size *
                                                              groups_in_record(problem.weight))
                                              : 31),
        sparse(problem.weight.sparse),
        zero_point(problem.weight.zero_point),
        bf16(problem.element == SPRAT_BF16),
        foreign_scales(problem.element != problem.weight.scale_element) {}

  int input_bytes() const { return is_half(input_element) ? 2 : 1; }
  int groups_per_block() const { return std::max(kBlockInputs >> group_shift, 1); }
};

struct TileIndex {
  int channels, tokens;
};

// Tiles are numbered within bands of token tiles, so that those running at one time form a rough
// square and share both their weights and their inputs in L2.
struct TileGrid {
  int channel_tiles, token_tiles, band;

  SPRAT_INLINE int64_t count() const { return int64_t{channel_tiles} * token_tiles; }

  SPRAT_INLINE TileIndex operator[](int tile) const {
    if (token_tiles == 1) return {tile, 0};
    const int first = tile / (band * channel_tiles) * band;
    const int height = at_most(token_tiles - first, band);
    const int within = tile - first * channel_tiles;
    return {within / height, first + within % height};
  }
};

struct Range {
  int begin, end;
};

// Share `part` of `parts` nearly equal shares of [0, count).
SPRAT_INLINE Range share_of(int count, int part, int parts) {
  return {int(unsigned(count) * part / parts), int(unsigned(count) * (part + 1) / parts)};
}

}  // namespace sprat::cuda
