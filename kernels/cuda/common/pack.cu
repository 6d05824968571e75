// Between the portable form and the layout of layout.h, and from that to floats.
#include "cuda/common/backend.h"
#include "cuda/common/chunk_codes.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/pack_scales.cuh"
#include "numeric/sparsity.h"

namespace sprat::cuda {
namespace {

// A CTA takes one chunk. Its threads take rows of eight inputs, so that neighbours are adjacent.
struct Chunk {
  int panel, number;
  uint8_t* packed;

  SPRAT_DEVICE Chunk(const Layout& layout, uint8_t* weight, const ChunkGrid& grid)
      : panel(grid.panel(blockIdx.x)),
        number(grid.chunk(blockIdx.x)),
        packed(weight + layout.chunk_offset(panel, number)) {}

  // With a row's place in the panel and in the chunk, and then in the whole weight.
  SPRAT_DEVICE void for_each_row(auto visit) const {
    const int row = threadIdx.x % kChunkRows;
    for (int slot = threadIdx.x / kChunkRows; slot < kPanelChannels;
         slot += kChunkThreads / kChunkRows) {
      visit(slot, row, int64_t{panel} * kPanelChannels + slot, int64_t{number} * kChunkRows + row);
    }
  }
};

// Up to eight bytes at `at`, of which `real` lie within the stored row.
template <bool Pack>
SPRAT_DEVICE void convert_stream(uint64_t& stream, uint8_t* at, int real) {
  if (real == 4 && reinterpret_cast<uintptr_t>(at) % 4 == 0) {
    if (Pack) stream = *reinterpret_cast<uint32_t*>(at);
    if (!Pack) *reinterpret_cast<uint32_t*>(at) = stream;
    return;
  }
#pragma unroll
  for (int byte = 0; byte < 8; ++byte) {
    if (Pack && byte < real) stream |= uint64_t{at[byte]} << 8 * byte;
    if (!Pack && byte < real) at[byte] = stream >> 8 * byte;
  }
}

// The first few CTAs of a panel also take its scales.
template <bool Pack>
__global__ void __launch_bounds__(kChunkThreads)
    convert(const SpratWeight weight, const Layout layout, const ChunkGrid grid,
            const SpratStored stored, uint8_t* packed) {
  __shared__ ChunkCodes codes;
  const Chunk chunk(layout, packed, grid);
  const SpratQuant& quant = weight.quant;
  if constexpr (!Pack) {
    codes.convert<false>(weight, layout.chunk, chunk.packed);
    __syncthreads();
  }
  const int64_t width = stored_row_bytes(weight), position_width = position_row_bytes(weight);
  const int bytes = bits_of(quant.element) >> quant.sparse;
  chunk.for_each_row([&](int slot, int row, int64_t channel, int64_t index) {
    const int real = channel < weight.n ? at_least(at_most(width - index * bytes, bytes), 0) : 0;
    uint64_t stream = Pack ? 0 : codes.stream(quant, slot, row);
    convert_stream<Pack>(
        stream, static_cast<uint8_t*>(stored.codes) + channel * width + index * bytes, real);
    if (Pack) codes.set_stream(quant, slot, row, stream);
    if (!quant.sparse) return;
    // Padding too must have positions that are in order.
    uint8_t& positions = positions_in(chunk.packed, weight, layout.chunk, slot, row);
    uint8_t* its = static_cast<uint8_t*>(stored.positions) + channel * position_width + index;
    if (Pack) positions = real ? *its : kFirstPositions * 0x11;
    if (!Pack && real) *its = positions;
  });
  if constexpr (Pack) {
    __syncthreads();
    codes.convert<true>(weight, layout.chunk, chunk.packed);
  }
  constexpr int kWarps = kChunkThreads / kWarpThreads;
  for (int pair = chunk.number * kWarps + threadIdx.x / kWarpThreads; pair < kPanelChannels / 2;
       pair += 2 * layout.k_tiles * kWarps) {
    convert_scales<Pack>(weight, stored, chunk.panel * kPanelChannels + 2 * pair,
                         threadIdx.x % kWarpThreads, packed);
  }
}

__global__ void __launch_bounds__(kChunkThreads)
    dequantize_chunk(const SpratWeight weight, const Layout layout, const ChunkGrid grid,
                     uint8_t* packed, const SpratSlab slab) {
  __shared__ ChunkCodes codes;
  const Chunk chunk(layout, packed, grid);
  codes.convert<false>(weight, layout.chunk, chunk.packed);
  __syncthreads();
  chunk.for_each_row([&](int slot, int row, int64_t channel, int64_t index) {
    StoredRow values{codes.stream(weight.quant, slot, row)};
    if (weight.quant.sparse)
      values.positions = positions_in(chunk.packed, weight, layout.chunk, slot, row);
    read_scales(weight, layout, packed, channel, index * kRowInputs, values);
    write_row(slab, weight.quant, values, channel, index * kRowInputs);
  });
}

// A CTA takes an id. Each of its warps decodes the id's fragment of another chunk.
__global__ void __launch_bounds__(kChunkThreads)
    look_up_id(const SpratWeight weight, const Layout layout, uint8_t* packed,
               const SpratLookUp job) {
  __shared__ ChunkCodes codes;
  const LookedUp id(weight, job, blockIdx.x);
  const int channel = id.channel(), warp = threadIdx.x / kWarpThreads,
            row = threadIdx.x % kWarpThreads;
  const int fragment = channel % kPanelChannels / kFragmentChannels;
  const int slot = warp * kFragmentChannels + channel % kFragmentChannels;
  for (int number = warp; number < 2 * layout.k_tiles; number += kChunkThreads / kWarpThreads) {
    // Shifted, since a warp of ChunkCodes takes the fragment that has its own number.
    uint8_t* chunk = packed + layout.chunk_offset(channel / kPanelChannels, number) +
                     (fragment - warp) * layout.chunk.fragment_bytes();
    codes.convert<false>(weight, layout.chunk, chunk);
    __syncwarp();
    if (row < kChunkRows) {
      const int input = number * kChunkInputs + row * kRowInputs;
      StoredRow values{codes.stream(weight.quant, slot, row)};
      if (weight.quant.sparse)
        values.positions = positions_in(chunk, weight, layout.chunk, slot, row);
      read_scales(weight, layout, packed, channel, input, values);
      id.write(values, input);
    }
    __syncwarp();
  }
}

template <class Kernel, class... Arguments>
void launch_chunks(Kernel kernel, const SpratWeight& weight, const ChunkGrid& grid,
                   const SpratContext& context, Arguments... arguments) {
  enter_device(context.device);
  Launch{grid.count(), kChunkThreads}(context.stream, kernel, weight, Layout(weight), grid,
                                      arguments...);
}

uint8_t* bytes_of(const void* packed) { return static_cast<uint8_t*>(const_cast<void*>(packed)); }

}  // namespace

void CommonBackend::pack(const SpratWeight& weight, const SpratStored& from, void* to,
                         const SpratContext& context) {
  launch_chunks(convert<true>, weight, ChunkGrid::of(weight), context, from, bytes_of(to));
}

void CommonBackend::unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                           const SpratContext& context) {
  launch_chunks(convert<false>, weight, ChunkGrid::of(weight), context, to, bytes_of(from));
}

void CommonBackend::dequantize_exactly(const SpratWeight& weight, const void* from,
                                       const SpratSlab& slab, const SpratContext& context) {
  launch_chunks(dequantize_chunk, weight, ChunkGrid::of(slab), context, bytes_of(from), slab);
}

void CommonBackend::look_up(const SpratWeight& weight, const void* from, const SpratLookUp& job,
                            const SpratContext& context) {
  check_gpu_tokens(job.count);
  enter_device(context.device);
  Launch{job.count, kChunkThreads}(context.stream, look_up_id, weight, Layout(weight),
                                   bytes_of(from), job);
}

}  // namespace sprat::cuda
