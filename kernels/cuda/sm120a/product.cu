// Picks a tile, and launches its kernel.
#include "cuda/common/launch.cuh"
#include "cuda/sm120a/kernel.cuh"

namespace sprat::cuda::blackwell {
namespace {

TileGrid grid_of(const Tile& tile, const Product& product) {
  return {ceil_div(product.weight_shape.rows, tile.channels),
          ceil_div(product.x_shape.rows, tile.tokens), 16};
}

// The largest that is over half full of tokens, and gives most multiprocessors a CTA. No 12.x was
// there to time. Each adds in its own order, so batch invariance keeps to one.
int choose_tile(const Product& product, int multiprocessors) {
  if (product.is_batch_invariant) return 2;
  int number = std::size(kTiles) - 1;
  while (number > 0 && (2 * product.x_shape.rows <= kTiles[number].tokens ||
                        3 * grid_of(kTiles[number], product).count() < 2 * multiprocessors))
    --number;
  return number;
}

template <int Element, int Block, int TileNumber = 0>
void launch(int tile, const Product& product, void* stream) {
  if constexpr (TileNumber + 1 < std::size(kTiles)) {
    if (tile != TileNumber) return launch<Element, Block, TileNumber + 1>(tile, product, stream);
  }
  constexpr auto kKernel = block_gemm_kernel<Element, Block, TileNumber>;
  constexpr int kSharedBytes = sizeof(SharedMemory<Element, Block, TileNumber>);
  static_assert(kSharedBytes <= 99 << 10, "12.x has 99 KB");
  const TileGrid grid = grid_of(kTiles[TileNumber], product);
  allow_shared_bytes<kKernel>(kSharedBytes);
  Launch{grid.count(), kGemmThreads, kSharedBytes}(stream, kKernel, product, grid);
}

}  // namespace

std::string probe_product(int device) {
  const std::string instruction = probe_block_mma(device);
  return instruction + ", code for " + capability_name(code_architecture(device));
}

void multiply(const Product& product, const SpratContext& context) {
  const int tile = choose_tile(product, partition_of(context).device.multiprocessors);
  with_operand_type(product.x_shape, [&]<int Element, int Block> {
    launch<Element, Block>(tile, product, context.stream);
  });
}

}  // namespace sprat::cuda::blackwell
