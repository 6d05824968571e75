// The arguments of a GEMM kernel, and the order of its tiles.
#pragma once

#include <algorithm>

#include "cuda/common/layout.h"
#include "numeric/epilogue.h"
#include "numeric/row_tiles.h"
#include "numeric/value_tables.h"

namespace sprat::cuda {

// A table of 16 halves, as one of their low bytes and one of their high bytes.
struct ByteTables {
  uint32_t low[kTableValues / 4] = {}, high[kTableValues / 4] = {};

  ByteTables(int element, int half_element) {
    for (int code = 0; code < kTableValues && has_value_table(element); ++code) {
      const uint32_t half = float_to_half(value_table(element)[code], half_element);
      low[code / 4] |= (half & 255) << code % 4 * 8, high[code / 4] |= half >> 8 << code % 4 * 8;
    }
  }
};

constexpr int kPairTableBytes = kTableValues * kTableValues * kWarpThreads * 4;

// How a plan divides the tokens: into `count` tiles of at most `rows`, with room for `tokens` each.
struct TokenTiles {
  int count, rows, tokens;
};

struct Gemm {
  Layout layout;
  const uint8_t* packed;
  const float* channel_scales;
  const uint8_t* x;  // Rows are 16-byte aligned, and zero from their end to a multiple of 16 bytes.
  int64_t x_row_bytes;
  uint16_t* y;
  SpratEpilogue epilogue;
  SpratRouting routing;
  int64_t expert_bytes;  // From one expert's packed weight to the next.
  int experts, m, n, k;
  int element, input_element;  // Of the weight, and of x as it lies.
  int group_shift;             // input >> group_shift is the group.
  bool sparse, zero_point;
  bool bf16;            // Of y.
  bool foreign_scales;  // The scales are of the other 16-bit type.
  bool is_plain;        // y is aligned pairs of sums, with only their scales and biases.
  bool is_swiglu;
  bool quantizes_input, has_token_scales, has_input_scales, is_batch_invariant;
  const float* input_scales = nullptr;  // Of FP8 blocks, as [token tile][K tile][the tile's room].
  ByteTables tables;

  explicit Gemm(const SpratProblem& problem)
      : layout(problem.weight),
        packed(static_cast<const uint8_t*>(problem.packed)),
        channel_scales(reinterpret_cast<const float*>(packed + layout.channel_scales_offset())),
        x(static_cast<const uint8_t*>(problem.x)),
        x_row_bytes(problem.x_stride * (token_element(problem.weight) ? 1 : 2)),
        y(static_cast<uint16_t*>(problem.y)),
        epilogue(problem.epilogue),
        routing(problem.routing),
        expert_bytes(expert_stride(layout.bytes())),
        experts(problem.weight.experts),
        m(problem.m),
        n(problem.weight.n),
        k(problem.weight.k),
        element(problem.weight.quant.element),
        input_element(byte_input_element(problem.weight) ? problem.weight.activation.element
                                                         : problem.element),
        group_shift(problem.weight.quant.group_scale.group_k
                        ? __builtin_ctz(problem.weight.quant.group_scale.group_k *
                                        groups_in_record(problem.weight))
                        : 31),
        sparse(problem.weight.quant.sparse),
        zero_point(problem.weight.quant.zero_point),
        bf16(problem.element == SPRAT_BF16),
        foreign_scales(problem.element != problem.weight.quant.group_scale.element),
        is_plain(n % 2 == 0 && !epilogue.activation && !epilogue.gate.is_on &&
                 !epilogue.transposed),
        is_swiglu(sprat::is_swiglu(epilogue)),
        quantizes_input(problem.weight.activation.element),
        has_token_scales(problem.weight.activation.row_scale.element),
        has_input_scales(has_fp8_block_activations(problem.weight)),
        is_batch_invariant(problem.plan == SPRAT_BATCH_INVARIANT),
        tables(element, problem.element) {}

  int input_bytes() const { return is_half(input_element) ? 2 : 1; }
  int groups_per_k_tile() const { return std::max(kTileK >> group_shift, 1); }

  SPRAT_INLINE bool is_grouped() const { return routing.tile_rows > 0; }
  LikelyRouting likely_routing() const { return {experts, m, routing}; }

  // The tiles of tokens to launch for. A grouped GEMM may turn out to have fewer.
  int token_tiles(int tile_tokens) const {
    return is_grouped() ? most_row_tiles(m, experts, routing.tile_rows) : ceil_div(m, tile_tokens);
  }
  double likely_token_tiles(int tile_tokens) const {
    const double most = token_tiles(tile_tokens);
    return is_grouped() ? std::min(likely_routing().row_tiles(routing.tile_rows), most) : most;
  }
  double likely_experts() const { return is_grouped() ? likely_routing().busy_experts() : 1; }

  // A dense GEMM is one expert.
  SPRAT_INLINE SpratRowTile row_tile(int index, int tile_tokens) const {
    if (is_grouped()) return routing.tiles[index];
    return {0, index * tile_tokens, at_most((index + 1) * tile_tokens, m)};
  }
  SPRAT_INLINE int64_t input_scale_index(int tile, int k_tile, int tile_tokens) const {
    return (int64_t{tile} * layout.k_tiles + k_tile) * tile_tokens;
  }
  SPRAT_INLINE const uint8_t* packed_of(int expert) const { return packed + expert * expert_bytes; }
  SPRAT_INLINE const float* channel_scales_of(int expert) const {
    return channel_scales + expert * (expert_bytes >> 2);
  }
};

struct TileIndex {
  int channels, tokens;
};

// Tiles are numbered within raster groups of token tiles, so that those running at one time form a
// rough square and share both their weights and their inputs in L2.
struct TileGrid {
  int channel_tiles, token_tiles, raster_group;

  SPRAT_INLINE int64_t count() const { return int64_t{channel_tiles} * token_tiles; }

  SPRAT_INLINE TileIndex operator[](int tile) const {
    if (token_tiles == 1) return {tile, 0};
    const unsigned first = unsigned(tile) / (raster_group * channel_tiles) * raster_group;
    const unsigned height = at_most(token_tiles - int(first), raster_group);
    const unsigned within = tile - first * channel_tiles;
    return {int(within / height), int(first + within % height)};
  }
};

struct Range {
  int begin, end;
};

// Range `part` of `parts` nearly equal ranges of [0, count).
SPRAT_INLINE Range nth_range(int count, int part, int parts) {
  return {int(unsigned(count) * part / parts), int(unsigned(count) * (part + 1) / parts)};
}

}  // namespace sprat::cuda
