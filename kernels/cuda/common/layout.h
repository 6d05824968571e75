// The packed form of the CUDA back ends. One copy serves mma.sync and wgmma, at every batch size.
//
// Channels go in panels of 128, and a panel is a run of 128 x 128 blocks along K. A block is
//     [2 chunks of 64 inputs][8 fragments of 16 channels][32 lanes][4 words]
// and each word is one lane's share of a 16 x 16 A operand. Operand rows r and r + 8 are channels
// 2r and 2r + 1, so that a lane's scales and outputs are adjacent in memory. The group records of
// all panels follow the codes of all panels.
#pragma once

#include "numeric/stored.h"

namespace sprat::cuda {

constexpr int kPanelChannels = 128;
constexpr int kStripChannels = 64;
constexpr int kFragmentChannels = 16;
constexpr int kBlockInputs = 128;
constexpr int kChunkInputs = 64;
constexpr int kSmallestGroup = 32;

constexpr int kFragmentBytes = kFragmentChannels * kChunkInputs / 2;
constexpr int kStripBytes = kStripChannels * kChunkInputs / 2;
constexpr int kChunkBytes = kPanelChannels * kChunkInputs / 2;
constexpr int kBlockBytes = kPanelChannels * kBlockInputs / 2;

using Record = GroupRecord<kPanelChannels>;

struct Layout {
  int panels, blocks, groups, record_bytes;

  SPRAT_INLINE explicit Layout(const SpratWeight& weight)
      : panels(ceil_div(weight.n, kPanelChannels)),
        blocks(ceil_div(weight.k, kBlockInputs)),
        groups(group_count(weight, round_up(weight.k, kBlockInputs))),
        record_bytes(Record::bytes(weight.zero_point)) {}

  SPRAT_INLINE int64_t block_offset(int panel, int block) const {
    return (int64_t{panel} * blocks + block) * kBlockBytes;
  }
  SPRAT_INLINE int64_t record_offset(int panel, int group) const {
    return block_offset(panels, 0) + (int64_t{panel} * groups + group) * record_bytes;
  }
  SPRAT_INLINE int64_t bytes() const { return record_offset(panels, 0); }
};

}  // namespace sprat::cuda
