// Which parts of which tiles a thread block computes. Its producer and consumers each walk this.
#pragma once

#include "cuda/sm90a/pipeline.cuh"

namespace sprat::cuda::sm90a {

struct Segment {
  int tile;
  Range blocks;  // Of K.
};

// Whole tiles come first, dealt out in turn. Then the shared tiles are laid end to end, and each
// thread block takes an equal stretch of their K, from its far end backwards. So a tile's early
// parts are the first thing that their blocks compute, and are ready by the time that the block
// with its last part, which computes that last, asks for them.
class Schedule {
 public:
  SPRAT_DEVICE explicit Schedule(const Arguments& arguments)
      : arguments_(arguments),
        whole_tile_(blockIdx.x / arguments.plan.splits),
        stretch_(stretch_of(arguments, blockIdx.x)) {}

  SPRAT_DEVICE static int rank(const Arguments& arguments) {
    return blockIdx.x % arguments.plan.splits;
  }

  SPRAT_DEVICE static int whole_tiles(const Arguments& arguments) {
    return arguments.grid.count() - arguments.plan.shared_tiles;
  }

  SPRAT_DEVICE static Range stretch_of(const Arguments& arguments, int thread_block) {
    const Plan& plan = arguments.plan;
    if (plan.shared_tiles == 0) return {0, 0};
    return share_of(plan.shared_tiles * arguments.gemm.layout.blocks, thread_block, plan.clusters);
  }

  SPRAT_DEVICE bool has_more() const {
    return whole_tile_ < whole_tiles(arguments_) || stretch_.begin < stretch_.end;
  }

  SPRAT_DEVICE Segment next() {
    const int blocks = arguments_.gemm.layout.blocks;
    if (whole_tile_ < whole_tiles(arguments_)) {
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
