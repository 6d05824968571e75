// The kernel of the `sm90a` back end, and its launch.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/decoders/value_tables.cuh"
#include "cuda/sm90a/producer.cuh"
#include "cuda/sm90a/split_k_reduction.cuh"
#include "cuda/sm90a/stream_k_fixup.cuh"

namespace sprat::cuda::sm90a {

template <class Decoder, int Number>
constexpr Tile kTileOf =
    kTiles[Number].with(ChunkShape{Decoder::kWords}, Decoder::Atom::kInput, Decoder::kInputScales,
                        !std::is_same_v<typename ForSharedTable<Decoder>::type, Decoder>);

template <class Decoder, Tile kTile, int Span>
SPRAT_DEVICE void consume(const Arguments& arguments, int warp, int lane) {
  Mainloop<Decoder, kTile, Span> mainloop(arguments, warp, lane);
  const StreamKFixup<Decoder, kTile> fixup(arguments, warp, lane);
  const StagedTokenScales<Decoder, kTile> token_scales(arguments, warp, lane);
  Schedule schedule(arguments);
  if (arguments.gemm.is_grouped()) {
    pdl_wait();
    // Brings tiles to L1 while the producer still waits for their count.
    if (threadIdx.x < arguments.grid.token_tiles)
      prefetch_to_l1(arguments.gemm.routing.tiles + threadIdx.x);
    if (!schedule.has_more()) return;
  }
  do {
    const Segment segment = schedule.next();
    const Place place = Schedule::place_of(arguments, segment);
    const int first_channel = place.panel * kPanelChannels;
    const Range tokens{place.rows.begin + lane_token(lane), place.rows.end};
    pdl_wait();
    token_scales.fetch(arguments.gemm, place.rows.begin);
    const auto writer = [&](int strip) {
      const int channel = first_channel + warp_channel<kTile>(warp, strip) + lane_channel(lane);
      return ChannelPairWriter<Decoder>(arguments.gemm, place.rows.expert, channel);
    };
    // Made now, so that their loads are done by the time that they are needed.
    const ChannelPairWriter<Decoder> writers[] = {writer(0), writer(kTile.strips() - 1)};
    Accumulators<Decoder, kTile> accumulators = {};
    mainloop.run(segment.k_tiles.end - segment.k_tiles.begin, place.rows.end - place.rows.begin,
                 accumulators);
    token_scales.wait();

    const SwappedWriter swapped(arguments.gemm, place.rows, first_channel, warp);
    if (arguments.plan.split_k > 1) {
      const SplitKReduction<Decoder, kTile> reduction(arguments, warp, lane);
      if constexpr (kTile.is_swapped()) {
        return reduction.finish(accumulators,
                                [&](int lot, const float* sums) { swapped.write(lot, sums); });
      } else {
        return reduction.finish(accumulators, writers, tokens);
      }
    }
    if (segment.k_tiles.end < arguments.gemm.layout.k_tiles) {
      fixup.give(accumulators);
      continue;
    }
    fixup.take(segment.k_tiles.begin, accumulators);
    if constexpr (kTile.is_swapped()) {
      swapped.write_all(accumulators[0]);
    } else {
#pragma unroll
      for (int strip = 0; strip < kTile.strips(); ++strip) {
        writers[strip].write(tokens, accumulators[strip], token_scales.from(0));
      }
    }
  } while (schedule.has_more());
}

// By number, because nvcc cannot launch a kernel that has a struct for a template argument.
template <class Decoder, int TileNumber, int Span>
__global__ void __launch_bounds__((kTileOf<Decoder, TileNumber>.threads()),
                                  (kTileOf<Decoder, TileNumber>.most_resident))
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Tile kTile = kTileOf<Decoder, TileNumber>;
  const int warp = warp_uniform(threadIdx.x / kWarpThreads), lane = threadIdx.x % kWarpThreads;
  if (warp == kTile.consumer_warps()) prefetch_head<kTile>(arguments.head);
  const bool is_cluster = arguments.plan.cluster_size() > 1;
  // The producer finds its first tile, and asks for its weights, while the barriers are made.
  if (warp >= kTile.consumer_warps()) {
    if (is_cluster) arrive_at_cluster();
    if constexpr (kTile.trades_registers()) give_up_registers<24>();
    if (warp > kTile.consumer_warps()) return is_cluster ? wait_for_cluster() : void();
    Producer<kTile, (Decoder::kScaleBytes > 0)> producer(arguments);
    const bool has_work = producer.start();
    wait_for_consumers<kTile.consumer_warps()>();
    if (is_cluster) wait_for_cluster();
    if (has_work && elect_one()) producer.run();
    return;
  }
  if (elect_one()) Ring(arguments).init_barriers<kTile>(arguments.plan, warp);
  __syncwarp();
  if (is_cluster) arrive_at_cluster();
  signal_producer<kTile.consumer_warps()>();
  if constexpr (kTile.table_bytes > 0)
    SharedTable::fill<kTile.consumer_warps() * kWarpThreads>(arguments.gemm.tables);
  sync_warps<kTile.consumer_warps()>();
  if (is_cluster) wait_for_cluster();
  if constexpr (kTile.trades_registers()) take_registers<240>();
  consume<typename ForSharedTable<Decoder>::type, kTile, Span>(arguments, warp, lane);
}

// x as boxes of this many tokens.
inline CUtensorMap map_of_x(const Gemm& gemm, int tokens) {
  static const auto encode = SPRAT_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);
  require(encode, "the driver has no tensor maps");
  const cuuint64_t sizes[] = {cuuint64_t(gemm.k), cuuint64_t(gemm.m)}, row_bytes = gemm.x_row_bytes;
  const cuuint32_t box[] = {cuuint32_t(kBoxRowBytes / gemm.input_bytes()), cuuint32_t(tokens)},
                   steps[] = {1, 1};
  const auto type =
      gemm.input_bytes() == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map;
  const CUresult result =
      encode(&map, type, 2, const_cast<uint8_t*>(gemm.x), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "the driver refused the tensor map of the input");
  return map;
}

template <class Decoder, int Span, int TileNumber = 0>
void launch_tile(const Arguments& arguments, const SpratContext& context) {
  const Plan& plan = arguments.plan;
  if constexpr (TileNumber + 1 < std::size(kTiles)) {
    if (plan.tile != TileNumber)
      return launch_tile<Decoder, Span, TileNumber + 1>(arguments, context);
  }
  if constexpr (kTileOf<Decoder, TileNumber>.exists()) {
    constexpr auto kKernel = gemm_kernel<Decoder, TileNumber, Span>;
    allow_shared_bytes<kKernel>(kMostSharedBytes - kTileOf<Decoder, TileNumber>.table_bytes);
    Launch{plan.ctas(), kTileOf<Decoder, TileNumber>.threads(), arguments.shared.bytes,
           /*pdl=*/true, plan.cluster_size()}(context.stream, kKernel, arguments);
  }
}

template <class Decoder>
void launch(const Gemm& gemm, const Plan& plan, void* workspace, const SpratContext& context) {
  const Arguments arguments{map_of_x(gemm, plan.box_rows(gemm)),
                            head_of(gemm, plan),
                            gemm,
                            plan,
                            plan.grid(gemm),
                            plan.tokens_taken(gemm),
                            plan.box_rows(gemm),
                            SharedLayout(plan, gemm, plan.stages),
                            static_cast<uint8_t*>(workspace)};
  if constexpr (Decoder::kScaleBytes > 0 && Decoder::kLeastGroup < Decoder::kUsualGroup) {
    if (gemm.groups_per_k_tile() > kTileK / Decoder::kUsualGroup)
      return launch_tile<Decoder, Decoder::kLeastGroup>(arguments, context);
  }
  launch_tile<Decoder, Decoder::kUsualGroup>(arguments, context);
}

}  // namespace sprat::cuda::sm90a
