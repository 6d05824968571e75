// The one thread of a block that issues its copies.
#pragma once

#include "cuda/sm90a/schedule.cuh"

namespace sprat::cuda::sm90a {

template <Tile kTile>
class Producer {
  // More would take bandwidth from the kernel that is still running.
  static constexpr int kPrefetchBlocks = 4;

 public:
  SPRAT_DEVICE explicit Producer(const Arguments& arguments)
      : arguments_(arguments), gemm_(arguments.gemm), ring_(arguments) {}

  SPRAT_DEVICE void run() {
    Schedule schedule(arguments_);
    Range blocks = aim_at(schedule.next());
    // Memory stays busy while the last kernel drains. Only a prefetch is safe this early: that
    // kernel may be writing these very weights, and L2 would still end up with what it wrote.
    prefetch_map(arguments_.x_map);
    prefetch(blocks.begin, min(kPrefetchBlocks, blocks.end - blocks.begin));
    wait_for_earlier_kernels();

    const uint64_t policy = l2_policy(arguments_.grid.token_tiles == 1);
    while (true) {
      for (int block = blocks.begin; block < blocks.end; ++block) {
        ring_.wait_until_emptied();
        fill_stage(block, policy);
        ring_.advance();
      }
      if (!schedule.has_more()) break;
      blocks = aim_at(schedule.next());
    }
    let_next_kernel_start();
  }

 private:
  SPRAT_DEVICE Range aim_at(Segment segment) {
    const TileIndex tile = arguments_.grid[segment.tile];
    first_token_ = tile.tokens * arguments_.tokens_taken;
    codes_ = gemm_.packed + gemm_.layout.block_offset(tile.channels, 0);
    records_ = gemm_.packed + gemm_.layout.record_offset(tile.channels, 0);
    return segment.blocks;
  }

  SPRAT_DEVICE uint64_t codes_offset(uint32_t block) const { return uint64_t{block} * kBlockBytes; }

  SPRAT_DEVICE uint64_t records_offset(uint32_t block) const {
    return uint64_t{block * kBlockInputs >> gemm_.group_shift} *
           uint32_t(gemm_.layout.record_bytes);
  }

  SPRAT_DEVICE void prefetch(int first, int count) const {
    const int record_bytes = records_offset(count - 1) + arguments_.shared.stage_record_bytes;
    prefetch_to_l2(records_ + records_offset(first), record_bytes);
    prefetch_to_l2(codes_ + codes_offset(first), count * kBlockBytes);
  }

  SPRAT_DEVICE void fill_stage(int block, uint64_t policy) const {
    const SharedLayout& shared = arguments_.shared;
    const Barrier filled = ring_.filled(ring_.stage());
    const int record_bytes = shared.stage_record_bytes;
    const uint32_t stage = ring_.base() + ring_.stage() * kTile.stage_bytes();
    const uint32_t records = ring_.base() + shared.records + ring_.stage() * record_bytes;
    filled.arrive_expecting(arguments_.tokens_taken * 2 * kBlockInputs + kBlockBytes +
                            record_bytes);
    copy_bytes(stage + 2 * kTile.chunk_x_bytes(), codes_ + codes_offset(block), kBlockBytes, filled,
               policy);
    copy_bytes(records, records_ + records_offset(block), record_bytes, filled, policy);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      copy_box(stage + chunk * kTile.chunk_x_bytes(), arguments_.x_map,
               block * kBlockInputs + chunk * kChunkInputs, first_token_, filled);
    }
  }

  const Arguments& arguments_;
  const Gemm& gemm_;
  Ring ring_;
  const uint8_t *codes_, *records_;
  int first_token_;
};

}  // namespace sprat::cuda::sm90a
