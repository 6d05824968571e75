// Between the portable form and the layout of layout.h.
#include "cuda/common/backend.h"
#include "cuda/common/lane_words.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/pack_scales.cuh"
#include "numeric/pruning.h"

namespace sprat::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostChunkWords = ChunkShape{9}.bytes() / 4;

// Between rows of stored codes and a chunk in shared memory, which starts as zeros if packing.
template <bool Pack>
__device__ void convert_codes(const SpratWeight& weight, const SpratStored& stored, int panel,
                              int chunk, uint32_t* words) {
  const ChunkShape shape = Layout(weight).chunk;
  const int bits = bits_of(weight.element),
            chunk_row_bytes = (kChunkInputs >> weight.sparse) * bits / 8;
  const int64_t row_bytes = stored_row_bytes(weight);
  for (int index = threadIdx.x; index < kPanelChannels * chunk_row_bytes; index += kThreads) {
    const int row = index / chunk_row_bytes, byte = index % chunk_row_bytes;
    const int64_t channel = panel * kPanelChannels + row, column = chunk * chunk_row_bytes + byte;
    if (channel >= weight.n || column >= row_bytes) continue;
    uint8_t& stored_byte = static_cast<uint8_t*>(stored.codes)[channel * row_bytes + column];
    const uint32_t flips = !packs_signed(weight) ? 0 : bits == 4 ? 0x88 : 0x80;
    uint32_t* fragment = words + row / kFragmentChannels * shape.fragment_bytes() / 4;
    uint32_t value = Pack ? stored_byte ^ flips : 0;
    int input = 8 * byte / bits, bit = 8 * byte % bits;
    for (int at = 0; at < 8; ++at) {
      const BitPlace place =
          place_in_fragment(shape, weight.element, weight.input_element != SPRAT_NONE,
                            row % kFragmentChannels, input, bit);
      if constexpr (Pack) {
        if (value >> at & 1) atomicOr(fragment + place.word, 1u << place.bit);
      } else {
        value |= (fragment[place.word] >> place.bit & 1) << at;
      }
      if (++bit == bits) bit = 0, ++input;
    }
    if constexpr (!Pack) stored_byte = value ^ flips;
  }
}

// Likewise. Padding too must have positions that are in order.
template <bool Pack>
__device__ void convert_positions(const SpratWeight& weight, const SpratStored& stored, int panel,
                                  int chunk, uint32_t* words) {
  constexpr int kChunkRowBytes = kChunkInputs / 8;
  const ChunkShape shape = Layout(weight).chunk;
  const int64_t row_bytes = position_row_bytes(weight);
  for (int index = threadIdx.x; index < kPanelChannels * kChunkRowBytes; index += kThreads) {
    const int row = index / kChunkRowBytes, byte = index % kChunkRowBytes;
    const int64_t channel = panel * kPanelChannels + row, column = chunk * kChunkRowBytes + byte;
    const bool real = channel < weight.n && column < row_bytes;
    uint8_t* stored_byte = static_cast<uint8_t*>(stored.positions) + channel * row_bytes + column;
    const BitPlace place = place_of_positions(shape, weight.input_element != SPRAT_NONE,
                                              row % kFragmentChannels, 2 * byte);
    uint8_t& packed_byte = reinterpret_cast<uint8_t*>(
        words + place.word)[row / kFragmentChannels * shape.fragment_bytes() + place.bit / 8];
    if constexpr (Pack) {
      packed_byte = real ? *stored_byte : kFirstPositions * 0x11;
    } else if (real) {
      *stored_byte = packed_byte;
    }
  }
}

// One thread block for each chunk. The first few of a panel also take its scales.
template <bool Pack>
__global__ void convert(const SpratWeight weight, const SpratStored stored, uint8_t* packed) {
  __shared__ uint32_t words[kMostChunkWords];
  const Layout layout(weight);
  const int panel = blockIdx.x / (2 * layout.blocks), chunk = blockIdx.x % (2 * layout.blocks);
  const int count = layout.chunk.bytes() / 4;
  uint32_t* packed_words = reinterpret_cast<uint32_t*>(packed) + int64_t{blockIdx.x} * count;
  for (int at = threadIdx.x; at < count; at += kThreads) words[at] = Pack ? 0 : packed_words[at];
  __syncthreads();
  convert_codes<Pack>(weight, stored, panel, chunk, words);
  if (weight.sparse) convert_positions<Pack>(weight, stored, panel, chunk, words);
  if constexpr (Pack) {
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += kThreads) packed_words[at] = words[at];
  }
  constexpr int kWarps = kThreads / kWarpThreads;
  for (int pair = chunk * kWarps + threadIdx.x / kWarpThreads; pair < kPanelChannels / 2;
       pair += 2 * layout.blocks * kWarps) {
    convert_scales<Pack>(weight, stored, panel * kPanelChannels + 2 * pair,
                         threadIdx.x % kWarpThreads, packed);
  }
}

template <bool Pack>
void launch_convert(const SpratWeight& weight, const SpratStored& stored, void* packed,
                    const SpratContext& context) {
  check(cudaSetDevice(context.device));
  const Layout layout(weight);
  Launch{int64_t{2} * layout.panels * layout.blocks, kThreads}(
      context.stream, convert<Pack>, weight, stored, static_cast<uint8_t*>(packed));
}

}  // namespace

void CommonBackend::pack(const SpratWeight& weight, const SpratStored& from, void* to,
                         const SpratContext& context) {
  launch_convert<true>(weight, from, to, context);
}

void CommonBackend::unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                           const SpratContext& context) {
  launch_convert<false>(weight, to, const_cast<void*>(from), context);
}

}  // namespace sprat::cuda
