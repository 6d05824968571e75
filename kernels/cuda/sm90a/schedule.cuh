// Which parts of which tiles a thread block computes. Its producer and consumers each walk this.
#pragma once

#include "cuda/sm90a/pipeline.cuh"

namespace sprat::cuda::sm90a {

struct Segment {
  int tile;
  Range blocks;  // Of K.
};

// Whole tiles are dealt out in turn. The shared tiles are laid end to end, and each cluster takes
// an equal stretch of their K, from its far end backwards. A tile's early parts are the first thing
// that their clusters compute, and so are ready by the time that the one with its last part, which
// computes that last, asks for them. The whole tiles come in between: clusters then finish them at
// different times, and do not all write at once.
class Schedule {
 public:
  SPRAT_DEVICE explicit Schedule(const Arguments& arguments)
      : arguments_(arguments), whole_tile_(cluster()), stretch_(stretch_of(arguments, cluster())) {}

  SPRAT_DEVICE static int cluster() { return __clusterIdx().x; }

  // This block's panel and tile of tokens.
  SPRAT_DEVICE static TileIndex place_of(const Arguments& arguments, Segment segment) {
    const TileIndex tile = arguments.grid[segment.tile];
    const int panels = arguments.plan.panels;
    return {tile.channels * panels + int(blockIdx.x & (panels - 1)), tile.tokens};
  }

  SPRAT_DEVICE static int rank(const Arguments& arguments) {
    return arguments.plan.splits > 1 ? __clusterRelativeBlockRank() : 0;
  }

  SPRAT_DEVICE static int whole_tiles(const Arguments& arguments) {
    return arguments.grid.count() - arguments.plan.shared_tiles;
  }

  SPRAT_DEVICE static Range stretch_of(const Arguments& arguments, int cluster) {
    const Plan& plan = arguments.plan;
    if (plan.shared_tiles == 0) return {0, 0};
    return share_of(plan.shared_tiles * arguments.gemm.layout.blocks, cluster, plan.clusters);
  }

  SPRAT_DEVICE bool has_more() const {
    return whole_tile_ < whole_tiles(arguments_) || stretch_.begin < stretch_.end;
  }

  SPRAT_DEVICE Segment next() {
    const int blocks = arguments_.gemm.layout.blocks;
    const bool has_early_part =
        unsigned(stretch_.end) % blocks != 0 && stretch_.begin < stretch_.end;
    if (whole_tile_ < whole_tiles(arguments_) && !has_early_part) {
      const Segment segment{whole_tile_,
                            share_of(blocks, rank(arguments_), arguments_.plan.splits)};
      whole_tile_ += arguments_.plan.clusters;
      return segment;
    }
    const int tile = unsigned(stretch_.end - 1) / blocks, start = tile * blocks;
    const Range part{max(stretch_.begin - start, 0), stretch_.end - start};
    stretch_.end = start;
    return {whole_tiles(arguments_) + tile, part};
  }

 private:
  const Arguments& arguments_;
  int whole_tile_;
  Range stretch_;
};

}  // namespace sprat::cuda::sm90a
