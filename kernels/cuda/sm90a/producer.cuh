// The one thread of a CTA that issues its copies.
#pragma once

#include "cuda/sm90a/schedule.cuh"

namespace sprat::cuda::sm90a {

inline Head head_of(const Gemm& gemm, const Plan& plan) {
  const int k_tiles = gemm.layout.k_tiles;
  const bool is_simple = !gemm.is_grouped() && plan.grid(gemm).token_tiles == 1 &&
                         plan.multicast == 1 && !plan.stream_k_tiles && k_tiles <= 4096;
  if (!is_simple) return {};
  return {gemm.packed, gemm.layout.k_tile_offset(1, 0), int(ceil_div(k_tiles << 16, plan.split_k)),
          at_most(plan.prefetch, k_tiles / plan.split_k)};
}

template <Tile kTile>
SPRAT_DEVICE void prefetch_head(const Head& head) {
  if (head.k_tiles == 0 || !elect_one()) return;
  const int first = __clusterRelativeBlockRank() * head.rank_step >> 16;
  prefetch_to_l2(
      head.codes + __clusterIdx().x * head.panel_bytes + first * kTile.chunk.k_tile_bytes(),
      head.k_tiles * kTile.chunk.k_tile_bytes());
}

template <Tile kTile, bool HasRecords>
class Producer {
 public:
  SPRAT_DEVICE explicit Producer(const Arguments& arguments)
      : arguments_(arguments), gemm_(arguments.gemm), ring_(arguments), schedule_(arguments) {}

  // The whole warp calls this. It touches no barrier, and returns whether the CTA has a tile.
  SPRAT_DEVICE bool start() {
    if (elect_one()) prefetch_map(arguments_.x_map);
    if (gemm_.is_grouped()) {
      // The fence keeps an earlier layer's tiles from being read out of L1.
      gemm_.routing.is_settled ? __threadfence() : pdl_wait();
      if (!schedule_.has_more()) return false;
    }
    aim_at(schedule_.next());
    // Memory stays busy while the last kernel drains. Only a prefetch is safe this early: that
    // kernel may be writing these very weights, and L2 would still end up with what it wrote.
    if (elect_one()) {
      prefetch(k_tiles_.begin, min(arguments_.plan.prefetch, k_tiles_.end - k_tiles_.begin));
      prefetch_channel_scales();
    }
    __syncwarp();
    return true;
  }

  SPRAT_DEVICE void run() {
    pdl_wait();
    // An expert with so few rows to a tile seldom has a second one.
    const uint64_t policy =
        l2_policy(arguments_.grid.token_tiles == 1 || (gemm_.is_grouped() && !kTile.is_large()));
    while (true) {
      for (int input = k_tiles_.begin * kTileK; input < k_tiles_.end * kTileK;
           input += kTile.stage_inputs()) {
        ring_.wait_until_emptied();
        ring_.wait_until_filled(arguments_.plan.window);
        fill_stage(input, policy);
        first_lap_ &= ring_.stage() + 1 < arguments_.plan.stages;
        ring_.advance();
      }
      if (!schedule_.has_more()) break;
      aim_at(schedule_.next());
      prefetch_channel_scales();
    }
    pdl_launch_dependents();
  }

 private:
  SPRAT_DEVICE void aim_at(Segment segment) {
    const auto [panel, token_tile, rows] = Schedule::place_of(arguments_, segment);
    const uint8_t* packed = gemm_.packed_of(rows.expert);
    first_token_ = rows.begin;
    if (kTile.is_elastic())
      copied_rows_ = gemm_.is_grouped()
                         ? (rows.end - rows.begin + kElasticBoxRows - 1) & -kElasticBoxRows
                         : arguments_.box_rows;
    codes_ = packed + gemm_.layout.k_tile_offset(panel, 0);
    records_ = packed + gemm_.layout.record_offset(panel, 0);
    channel_scales_ = gemm_.channel_scales_of(rows.expert) + panel * kPanelChannels;
    input_scales_ = gemm_.input_scales + gemm_.input_scale_index(token_tile, 0, kTile.tokens);
    k_tiles_ = segment.k_tiles;
  }

  SPRAT_DEVICE void prefetch_channel_scales() const {
    if (!kTile.has_input_scales && gemm_.layout.channel_scale_bytes)
      prefetch_to_l2(channel_scales_, kPanelChannels * sizeof(float));
  }

  SPRAT_DEVICE uint64_t codes_offset(uint32_t input) const {
    return uint64_t{input / kChunkInputs} * kTile.chunk.bytes();
  }

  // Every stage gets the records of its whole K tile.
  SPRAT_DEVICE uint64_t records_offset(uint32_t k_tile) const {
    return uint64_t{k_tile * kTileK >> gemm_.group_shift} * uint32_t(gemm_.layout.record_bytes);
  }

  SPRAT_DEVICE void prefetch(int first, int count) const {
    if constexpr (HasRecords) {
      const int record_bytes = records_offset(count - 1) + arguments_.shared.stage_record_bytes;
      prefetch_to_l2(records_ + records_offset(first), record_bytes);
    }
    if (arguments_.head.k_tiles > 0) return;  // They have been asked for.
    prefetch_to_l2(codes_ + codes_offset(first * kTileK), count * kTile.chunk.k_tile_bytes());
  }

  SPRAT_DEVICE void fill_stage(uint32_t input, uint64_t policy) const {
    const SharedLayout& shared = arguments_.shared;
    const Barrier filled = ring_.filled(ring_.stage());
    const uint32_t stage = ring_.base() + ring_.stage() * kTile.stage_bytes();
    const bool multicasts = kTile.is_large() && arguments_.plan.multicast > 1;
    const bool copies_x = !multicasts || issues_multicast(ring_.stage());
    if (!copies_x && !first_lap_) arrive_in_cta(blockIdx.x % 2 ^ 1, ring_.emptied(ring_.stage()));

    const int record_bytes = HasRecords ? shared.stage_record_bytes : 0;
    const int rows = kTile.is_elastic() ? copied_rows_ : arguments_.box_rows;
    filled.arrive_expecting(rows * kTile.boxes() * kBoxRowBytes + kTile.code_bytes() +
                            record_bytes + kTile.input_scale_bytes());
    copy_bytes(stage + kTile.boxes() * kTile.box_bytes(), codes_ + codes_offset(input),
               kTile.code_bytes(), filled, policy);
    if constexpr (HasRecords) {
      copy_bytes(ring_.base() + shared.records + ring_.stage() * record_bytes,
                 records_ + records_offset(input / kTileK), record_bytes, filled, policy);
    }
    if constexpr (kTile.has_input_scales) {
      copy_bytes(ring_.base() + shared.input_scales + ring_.stage() * kTile.input_scale_bytes(),
                 input_scales_ + uint64_t{input / kTileK} * kTile.tokens, kTile.input_scale_bytes(),
                 filled, l2_policy(false));
    }
    if (!copies_x) return;
    int row = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int box = 0; box < kTile.boxes(); ++box) {
        copy_box(stage + box * kTile.box_bytes() + row * kBoxRowBytes, arguments_.x_map,
                 input + box * kBoxRowBytes / kTile.input_bytes, first_token_ + row, filled,
                 multicasts);
      }
    } while (kTile.is_elastic() && (row += arguments_.box_rows) < rows);
  }

  const Arguments& arguments_;
  const Gemm& gemm_;
  Ring ring_;
  Schedule schedule_;
  Range k_tiles_;
  const float *channel_scales_, *input_scales_;
  const uint8_t *codes_, *records_;
  int first_token_, copied_rows_;
  bool first_lap_ = true;
};

}  // namespace sprat::cuda::sm90a
