// Between the portable form and the layout of layout.h.
#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"

namespace sprat::cuda {
namespace {

constexpr int kBlockWords = kBlockBytes / 4;
constexpr int kThreads = 256;

// The channel and the pair of inputs that a slot of a block's word holds.
struct Place {
  int channel;
  int64_t pair;

  __device__ Place(int panel, int block, int word, int slot) {
    const int step = word % 4, lane = word / 4 % 32, fragment = word / 128 % 8, chunk = word / 1024;
    channel = panel * kPanelChannels + fragment * kFragmentChannels + lane / 4 * 2 + slot % 2;
    pair = (block * kBlockInputs + chunk * kChunkInputs + step * 16) / 2 + lane % 4 + slot / 2 * 4;
  }
};

// One thread block for each block of codes. It also takes its share of the panel's records.
template <bool Pack>
__global__ void convert(const SpratWeight weight, const SpratStored stored, uint8_t* packed) {
  const Layout layout(weight);
  const int panel = blockIdx.x / layout.blocks, block = blockIdx.x % layout.blocks;
  const int64_t pairs = stored_row_bytes(weight);
  auto* words = reinterpret_cast<uint32_t*>(packed + layout.block_offset(panel, block));
  for (int index = threadIdx.x; index < kBlockWords; index += kThreads) {
    uint32_t word = Pack ? 0 : words[index];
    for (int slot = 0; slot < 4; ++slot) {
      const Place place(panel, block, index, slot);
      if constexpr (Pack) {
        word |= pair_into_word(stored_pair(weight, stored, place.channel, place.pair), slot);
      } else if (place.channel < weight.n && place.pair < pairs) {
        static_cast<uint8_t*>(stored.codes)[place.channel * pairs + place.pair] =
            pair_from_word(word, slot);
      }
    }
    if constexpr (Pack) words[index] = word;
  }

  if (threadIdx.x >= kPanelChannels) return;
  const int channel = panel * kPanelChannels + threadIdx.x;
  for (int group = block; group < layout.groups; group += layout.blocks) {
    uint8_t* record = packed + layout.record_offset(panel, group);
    if constexpr (Pack) {
      Record::pack(weight, stored, channel, group, record);
    } else if (channel < weight.n && group < group_count(weight, weight.k)) {
      Record::unpack(weight, record, channel, group, stored);
    }
  }
}

template <bool Pack>
void launch_convert(const SpratWeight& weight, const SpratStored& stored, void* packed,
                    const SpratContext& context) {
  check(cudaSetDevice(context.device));
  const Layout layout(weight);
  Launch{int64_t{layout.panels} * layout.blocks, kThreads}(context.stream, convert<Pack>, weight,
                                                           stored, static_cast<uint8_t*>(packed));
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
