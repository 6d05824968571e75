// Which parts of which tiles a CTA computes. Its producer and consumers each walk this.
#pragma once

#include "cuda/sm90a/pipeline.cuh"

namespace sprat::cuda::sm90a {

struct Segment {
  int tile;
  Range k_tiles;  // Of K.
};

// What a CTA takes of a segment's tile.
struct Place {
  int panel, token_tile;
  SpratRowTile rows;
};

// Whole tiles are dealt out in turn. The stream-K tiles are laid end to end, and each cluster takes
// an equal range of their K, from its far end backwards. A tile's early parts are the first thing
// that their clusters compute, and so are ready by the time that the one with its last part, which
// computes that last, asks for them. The whole tiles come in between: clusters then finish them at
// different times, and do not all write at once.
class Schedule {
 public:
  SPRAT_DEVICE explicit Schedule(const Arguments& arguments)
      : arguments_(arguments), whole_tile_(cluster()), range_(range_of(arguments, cluster())) {}

  SPRAT_DEVICE static int cluster() { return __clusterIdx().x; }

  // A grouped GEMM's is known only once its slots have been routed.
  SPRAT_DEVICE static TileGrid grid(const Arguments& arguments) {
    TileGrid grid = arguments.grid;
    if (arguments.gemm.is_grouped()) grid.token_tiles = *arguments.gemm.routing.tile_count;
    return grid;
  }

  SPRAT_DEVICE static Place place_of(const Arguments& arguments, Segment segment) {
    const TileIndex tile = grid(arguments)[segment.tile];
    const int multicast = arguments.plan.multicast;
    return {tile.channels * multicast + int(blockIdx.x & (multicast - 1)), tile.tokens,
            arguments.gemm.row_tile(tile.tokens, arguments.tokens_taken)};
  }

  SPRAT_DEVICE static int rank(const Arguments& arguments) {
    return arguments.plan.split_k > 1 ? __clusterRelativeBlockRank() : 0;
  }

  SPRAT_DEVICE static int whole_tiles(const Arguments& arguments) {
    return grid(arguments).count() - arguments.plan.stream_k_tiles;
  }

  SPRAT_DEVICE static Range range_of(const Arguments& arguments, int cluster) {
    const Plan& plan = arguments.plan;
    if (plan.stream_k_tiles == 0) return {0, 0};
    return nth_range(plan.stream_k_tiles * arguments.gemm.layout.k_tiles, cluster, plan.clusters);
  }

  SPRAT_DEVICE bool has_more() const {
    return whole_tile_ < whole_tiles(arguments_) || range_.begin < range_.end;
  }

  SPRAT_DEVICE Segment next() {
    const int k_tiles = arguments_.gemm.layout.k_tiles;
    const bool has_partial = range_.begin < range_.end && unsigned(range_.end) % k_tiles != 0;
    if (whole_tile_ < whole_tiles(arguments_) && !has_partial) {
      const int split_k = arguments_.plan.split_k;
      Segment segment{whole_tile_, {0, k_tiles}};
      if (split_k > 1) segment.k_tiles = nth_range(k_tiles, rank(arguments_), split_k);
      whole_tile_ += arguments_.plan.clusters;
      return segment;
    }
    const int tile = unsigned(range_.end - 1) / k_tiles, start = tile * k_tiles;
    const Range part{max(range_.begin - start, 0), range_.end - start};
    range_.end = start;
    return {whole_tiles(arguments_) + tile, part};
  }

 private:
  const Arguments& arguments_;
  int whole_tile_;
  Range range_;
};

}  // namespace sprat::cuda::sm90a
