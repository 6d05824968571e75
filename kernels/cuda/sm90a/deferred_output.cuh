// A tile's output, left in registers and stored a little at a time while the next tile is
// multiplied. Storing it at once leaves the tensor cores idle, and all multiprocessors would do so
// together.
#pragma once

#include "cuda/common/output.cuh"
#include "cuda/sm90a/tiles.h"

namespace sprat::cuda::sm90a {

template <Tile kTile>
struct DeferredOutput {
  // Only these tiles have the registers to spare.
  static constexpr bool kExists =
      kTile.trades_registers() && kTile.input_bytes == 1 && !kTile.promotes;
  static constexpr int kKTiles = 4;  // Of the next tile, over which the stores are spread.
  static constexpr int kPairs = kTile.tokens / 4;

  uint32_t pairs[kPairs];
  PairColumn column;
  bool is_waiting = false;  // The same for all of a CTA.

  SPRAT_DEVICE void store(int part, int parts) const {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair * parts / kPairs == part) column.store(pair, pairs[pair]);
    }
  }
};

}  // namespace sprat::cuda::sm90a
