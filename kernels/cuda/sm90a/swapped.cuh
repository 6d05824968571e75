// Large tiles of FP8 blocks have the tokens as operand A, and the weights as B. A lane then has two
// tokens, whose scales stay in registers, and promoting a sum is one multiply-add.
#pragma once

#include "cuda/sm90a/operands.cuh"

namespace sprat::cuda::sm90a {

// A warpgroup takes 64 tokens in each pass. Of those, a lane has this one and the eighth after it.
constexpr int kPassAccumulators = kPanelChannels / 2;
SPRAT_DEVICE int swapped_token(int pass, int warp, int lane) {
  return pass * 128 + warp * 16 + lane / 4;
}

// Of each eight accumulators, for one of its two tokens, a lane has four channels in a row.
SPRAT_DEVICE int swapped_channel(int eight, int lane) {
  return eight * kFragmentChannels + lane % 4 * 4;
}
SPRAT_DEVICE constexpr int swapped_index(int eight, int token, int channel) {
  return 8 * eight + channel % 2 * 4 + token * 2 + channel / 2;
}

// `scales_of` gives those of four channels.
SPRAT_DEVICE void promote_pass(float* totals, const float* sums, float2 token_scales,
                               auto scales_of) {
#pragma unroll
  for (int eight = 0; eight < kPassAccumulators / 8; ++eight) {
    const float4 four = scales_of(eight);
    const float scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int index = swapped_index(eight, at / 4, at % 4);
      totals[index] += sums[index] * (scales[at % 4] * (at < 4 ? token_scales.x : token_scales.y));
    }
  }
}

// With `IsOneBlock`, the panel's even channels share a scale, and so do its odd ones, as they do
// unless rows were cut or reordered. It stops where they do not, and returns the K tiles left.
template <bool IsOneBlock, class Decoder, Tile kTile>
SPRAT_DEVICE int run_swapped(StageReader<Decoder, kTile>& stages, int k_tiles, int tokens, int warp,
                             int lane, Accumulators<Decoder, kTile>& totals) {
  static_assert(Decoder::Atom::kWeight == SPRAT_E4M3 && Decoder::Atom::kInput == SPRAT_E4M3);
  int unreleased = -1;
#pragma unroll 1
  do {
    const auto operands = stages.next_stage();
    const Ring position = stages.ring;
    stages.ring.advance();
    const auto* scales = reinterpret_cast<const float4*>(operands.panel_scales());
    float2 pair;
#pragma unroll
    for (int pass = 0; pass < kTile.tokens / 128; ++pass) {
      // The branch also stops ptxas from starting a pass in other registers, of which it has none.
      if (pass > 0 && swapped_token(pass, warp / 4 * 4, 0) >= tokens) break;
      float sums[kPassAccumulators];
      begin_multiplies();
#pragma unroll
      for (int input = 0; input < kTileK; input += Decoder::Atom::kInputs) {
        multiply_add(sums, operands.x_descriptor(input, pass * 128 + (warp >> 2) * 64),
                     operands.weights_descriptor(input), input == 0);
      }
      commit_multiplies();
      bool differs = false;
      if (pass == 0) {
        fence_async_proxy();
        if (unreleased >= 0) stages.ring.emptied(unreleased).arrive();
        if constexpr (IsOneBlock) {
          pair = *reinterpret_cast<const float2*>(scales);
          const float4 mine = scales[lane];
          differs = __any_sync(
              ~0u, mine.x != pair.x | mine.y != pair.y | mine.z != pair.x | mine.w != pair.y);
        }
      }
      const float* first = operands.token_scales() + swapped_token(pass, warp, lane);
      const float2 token_scales{first[0], first[8]};
      wait_for_multiplies<0>();
      pin(sums);
      if (differs) {
        stages.ring = position;
        return k_tiles;
      }
      promote_pass(totals[0] + pass * kPassAccumulators, sums, token_scales, [&](int eight) {
        return IsOneBlock ? float4{pair.x, pair.y, pair.x, pair.y}
                          : scales[swapped_channel(eight, lane) / 4];
      });
      pin(totals[0]);
    }
    unreleased = position.stage();
  } while (--k_tiles > 0);
  stages.release(unreleased);
  return 0;
}

// Writes a lot of 16 accumulators at a time.
class SwappedWriter {
  // All but the first are for whole fours of channels with no bias.
  enum Path { kGeneral, kPlain, kSwiglu };

 public:
  SPRAT_DEVICE SwappedWriter(const Gemm& gemm, SpratRowTile rows, int first_channel, int warp)
      : gemm_(gemm), rows_(rows), first_channel_(first_channel), warp_(warp), lane_(read_lane()) {}

  template <int Count>
  SPRAT_DEVICE void write_all(const float (&accumulators)[Count]) const {
    const bool is_simple = gemm_.n % 4 == 0 && !gemm_.epilogue.bias;
    if (is_simple && gemm_.is_plain) {
#pragma unroll
      for (int lot = 0; lot < Count / 16; ++lot) write<kPlain>(lot, accumulators + 16 * lot);
    } else if (is_simple && gemm_.is_swiglu) {
#pragma unroll
      for (int lot = 0; lot < Count / 16; ++lot) write<kSwiglu>(lot, accumulators + 16 * lot);
    } else {
      for_each_lot<1>(&accumulators,
                      [&](int, int first, const float* lot) { write(first / 16, lot); });
    }
  }

  template <Path kPath = kGeneral>
  SPRAT_DEVICE void write(int lot, const float* accumulators) const {
    if (rows_.begin + swapped_token(lot / 4, warp_, 0) >= rows_.end) return;
    const SpratEpilogue& epilogue = gemm_.epilogue;
    const int token = rows_.begin + swapped_token(lot / 4, warp_, lane_);
    const auto channel_of = [&](int at) {
      return first_channel_ + swapped_channel(lot % 4 * 2 + at / 8, lane_) + at % 4;
    };
    float values[16];
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const auto channel =
          ChannelEpilogue::load(kPath == kGeneral ? epilogue : SpratEpilogue{}, nullptr, 1,
                                min(channel_of(at), gemm_.n - 1), int64_t{rows_.expert} * gemm_.n);
      values[at] = channel(accumulators[swapped_index(at / 8, at / 4 % 2, at % 4)], 1);
    }
    if (kPath == kGeneral) activate_or_gate(epilogue, values);
#pragma unroll
    for (int at = 0; at < 16 && kPath == kSwiglu; at += 2)
      values[at] = swiglu(values[at], values[at + 1]);
#pragma unroll
    for (int at = 0; at < 16; at += 4) {
      const int row = token + at / 4 % 2 * 8;
      if (row < rows_.end && channel_of(at) < gemm_.n)
        store<kPath>(row, channel_of(at), values + at);
    }
  }

 private:
  // Afresh, or what comes of it is hoisted over the mainloop, which has no register to spare.
  SPRAT_DEVICE static int read_lane() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
  }

  template <Path kPath>
  SPRAT_DEVICE void store(int64_t row, int channel, const float* four) const {
    const int is_gated = kPath == kGeneral ? gemm_.epilogue.gate.is_on : kPath == kSwiglu,
              element = gemm_.bf16 ? SPRAT_BF16 : SPRAT_FP16;
    uint16_t* to = gemm_.y + (row * gemm_.n + channel >> is_gated);
    const uint2 pairs{round_pair({four[0], is_gated ? four[2] : four[1]}, element),
                      round_pair({four[2], four[3]}, element)};
    if (kPath != kGeneral || gemm_.n % 4 == 0) {
      return is_gated ? __stcs(reinterpret_cast<uint32_t*>(to), pairs.x)
                      : __stcs(reinterpret_cast<uint2*>(to), pairs);
    }
    const int count = min(gemm_.n - channel, 4) >> is_gated;
#pragma unroll 1
    for (int at = 0; at < count; ++at) to[at] = (at < 2 ? pairs.x : pairs.y) >> at % 2 * 16;
  }

  const Gemm& gemm_;
  const SpratRowTile rows_;
  const int first_channel_, warp_, lane_;
};

}  // namespace sprat::cuda::sm90a
