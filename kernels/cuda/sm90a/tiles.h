// The tiles of the `sm90a` back end, and how a CTA's shared memory is divided.
#pragma once

#include "cuda/common/gemm.h"

namespace sprat::cuda::sm90a {

constexpr int kWarpgroupThreads = 128;
constexpr int kMostStages = 16;
constexpr int kMostSplitK = 8;                  // The largest portable cluster.
constexpr int kFragmentAccumulatorBytes = 512;  // 16 channels x 8 tokens.
constexpr int kBoxRowBytes = 128;  // x is copied in boxes, with this much of each token.
constexpr int kElasticBoxRows = 32;
constexpr int kMostSharedBytes = 227 << 10;

// A tile is one panel of channels by some number of tokens.
struct Tile {
  int tokens;
  int warpgroups;  // That multiply, each taking one or two strips. One more warp issues the copies.
  int most_resident;  // CTAs that a multiprocessor has registers for.
  int batch;          // The most steps in one commit of wgmma.
  // Of the format.
  ChunkShape chunk = {};
  int input_bytes = 0;
  // FP8 wgmma keeps only some 14 bits of a sum, so each K tile's are added to a second set.
  bool promotes = false;
  bool has_input_scales = false;
  int table_bytes = 0;  // Of static shared memory.

  SPRAT_INLINE constexpr Tile with(ChunkShape its_chunk, int input, bool input_scales,
                                   bool has_table) const {
    Tile tile = *this;
    tile.chunk = its_chunk, tile.input_bytes = is_half(input) ? 2 : 1;
    tile.promotes = is_fp8(input), tile.has_input_scales = input_scales;
    if (has_table) {
      tile.table_bytes = kPairTableBytes;
      tile.most_resident = at_most(most_resident, 2);
      tile.batch = 4;  // So that all of a chunk's look-ups are waited for at once.
    }
    // Two such CTAs of two warpgroups would spill their second set of sums.
    if (tile.promotes && tokens == 64) tile.warpgroups = 1;
    return tile;
  }

  // Its tokens are operand A, 128 at a time.
  SPRAT_INLINE constexpr bool is_swapped() const { return has_input_scales && tokens >= 128; }
  SPRAT_INLINE constexpr bool exists() const { return !is_swapped() || tokens % 128 == 0; }
  SPRAT_INLINE constexpr bool is_small() const { return tokens <= 16; }
  SPRAT_INLINE constexpr bool is_large() const { return tokens > 64; }
  SPRAT_INLINE constexpr int strips() const { return kPanelChannels / kStripChannels / warpgroups; }
  SPRAT_INLINE constexpr int consumer_warps() const { return 4 * warpgroups; }
  SPRAT_INLINE constexpr int fragments() const {
    return kPanelChannels / kFragmentChannels * tokens / 8;
  }

  // A stage holds a K tile, or only a chunk if three K tiles would not fit: boxes, then codes.
  SPRAT_INLINE constexpr int stage_inputs() const {
    const int k_tile_bytes = tokens * kTileK * input_bytes + chunk.k_tile_bytes();
    const int room = kMostSharedBytes - table_bytes;
    return 3 * (k_tile_bytes + 4 * Record::kMostBytes) > room ? kChunkInputs : kTileK;
  }
  SPRAT_INLINE constexpr int box_bytes() const { return tokens * kBoxRowBytes; }
  SPRAT_INLINE constexpr int boxes() const { return stage_inputs() * input_bytes / kBoxRowBytes; }
  SPRAT_INLINE constexpr int code_bytes() const {
    return stage_inputs() / kChunkInputs * chunk.bytes();
  }
  SPRAT_INLINE constexpr int stage_bytes() const { return boxes() * box_bytes() + code_bytes(); }

  // What one warp passes to the stream-K fix-up: its accumulators, and a cache line for a flag.
  SPRAT_INLINE constexpr int partial_bytes() const {
    return fragments() / consumer_warps() * kFragmentAccumulatorBytes + 128;
  }
  // Registers move only between whole warpgroups, so a producer that gives its own up is one.
  SPRAT_INLINE constexpr bool trades_registers() const {
    return is_elastic() || tokens > (promotes ? 96 : 128);
  }
  SPRAT_INLINE constexpr int threads() const {
    return warpgroups * kWarpgroupThreads + (trades_registers() ? kWarpgroupThreads : 32);
  }
  SPRAT_INLINE constexpr int input_scale_bytes() const { return has_input_scales * 4 * tokens; }
  // Experts' tiles are seldom full. An elastic one multiplies only as many tokens as it has,
  // rounded up to one of its widths. With a fourth the largest spills, and with a fifth ptxas
  // serializes.
  static constexpr int kWidths = 3;
  SPRAT_INLINE constexpr bool is_elastic() const {
    return (tokens == 96 || tokens == 256) && input_bytes == 2;
  }
  SPRAT_INLINE constexpr int width(int number) const {
    if (tokens == 96) return 96 - 16 * number;
    return number == 0 ? 256 : number == 1 ? 216 : 144;
  }
  // CTAs that split a tile deal its fragments out in lots, and write a lot at a time.
  SPRAT_INLINE constexpr int lot_fragments() const { return is_large() ? 4 : is_small() ? 1 : 2; }
  SPRAT_INLINE constexpr int lots() const { return fragments() / lot_fragments(); }
  SPRAT_INLINE constexpr int lot_bytes() const {
    return lot_fragments() * kFragmentAccumulatorBytes;
  }
  // A small inbox has memory of its own, so that accumulators can be sent while others still
  // multiply.
  SPRAT_INLINE constexpr bool inbox_is_apart() const { return tokens <= 32; }
};

constexpr Tile kTiles[] = {
    {8, 1, 4, 2},  {16, 1, 4, 2},  {32, 2, 2, 4},  {48, 2, 2, 2},  {64, 2, 2, 2},
    {96, 2, 1, 4}, {128, 2, 1, 4}, {160, 2, 1, 4}, {192, 2, 1, 4}, {256, 2, 1, 4},
};

inline Tile tile_for(const Tile& plain, const Gemm& gemm) {
  return plain.with(gemm.layout.chunk, gemm.input_element, gemm.has_input_scales,
                    has_value_table(gemm.element));
}
inline Tile tile_for(int number, const Gemm& gemm) { return tile_for(kTiles[number], gemm); }

// A cluster is one CTA, or several that split the K of their only tile, or two that take
// neighbouring panels and multicast x.
struct Plan {
  int tile;  // Index into kTiles.
  int split_k;
  int multicast;  // CTAs that get each copy of x.
  int resident;   // CTAs that divide a multiprocessor's shared memory.
  int clusters;
  int stream_k_tiles = 0;  // The last tiles, cut along K into equal ranges for all clusters.
  int stages = 0;
  int window = 0;    // The most stages that are on their way at once.
  int prefetch = 0;  // K tiles, asked for before the last kernel has ended.

  SPRAT_INLINE int cluster_size() const { return split_k * multicast; }
  SPRAT_INLINE int64_t ctas() const { return int64_t{clusters} * cluster_size(); }

  // Of what a cluster computes.
  TileGrid grid(const Gemm& gemm) const {
    const int tokens = kTiles[tile].tokens;
    // A weight too large for L2 is read again for each raster group, and bytes leave room for
    // taller ones.
    const bool is_tall = gemm.input_bytes() == 1 && int64_t{gemm.n} * gemm.k > 32 << 20;
    const int raster_group = ceil_div(is_tall ? 2048 : 1024, tokens);
    return {gemm.layout.panels / multicast, gemm.token_tiles(tokens), raster_group};
  }

  // The tokens that each tile really takes. They are dealt evenly, because the copy engine is slow
  // to fill rows that lie outside x. A stage's other rows hold junk, whose accumulators are
  // dropped.
  int tokens_taken(const Gemm& gemm) const {
    if (gemm.is_grouped()) return gemm.routing.tile_rows;
    const int even_share = round_up(ceil_div(gemm.m, grid(gemm).token_tiles), 2);
    return at_most(even_share, gemm.m);
  }

  TokenTiles token_tiles(const Gemm& gemm) const {
    return {grid(gemm).token_tiles, tokens_taken(gemm), kTiles[tile].tokens};
  }

  // Experts' tiles differ, and a narrow one must not pay for a whole tile's copy of x.
  int box_rows(const Gemm& gemm) const {
    return gemm.is_grouped() && tile_for(tile, gemm).is_elastic() ? kElasticBoxRows
                                                                  : tokens_taken(gemm);
  }
};

// Byte offsets. The stages' records lie apart, to keep the stages aligned.
struct SharedLayout {
  int stage_record_bytes, records, input_scales, inbox, token_scales, barriers, bytes;

  SharedLayout(const Plan& plan, const Gemm& gemm, int stages) {
    const Tile tile = tile_for(plan.tile, gemm);
    const int split_k = plan.split_k;
    const int inbox_bytes = split_k > 1 ? round_up(tile.lots(), split_k) * tile.lot_bytes() : 0;
    stage_record_bytes = gemm.groups_per_k_tile() * gemm.layout.record_bytes;
    records = stages * tile.stage_bytes();
    input_scales = records + stages * stage_record_bytes;
    const int ring_bytes = input_scales + stages * tile.input_scale_bytes();
    inbox = tile.inbox_is_apart() ? ring_bytes : 0;
    token_scales = at_least(ring_bytes, inbox + inbox_bytes);
    barriers = token_scales + gemm.has_token_scales * 4 * tile.consumer_warps() * tile.tokens;
    bytes = barriers + 8 * (2 * stages + 2);
  }
};

}  // namespace sprat::cuda::sm90a
