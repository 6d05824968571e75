// From accumulators to y.
#pragma once

#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"
#include "numeric/epilogue.h"

namespace sprat::cuda {

// A lane's place in an accumulator fragment of 16 channels and 8 tokens. It holds four sums:
// (channel, token), (channel, token + 1), (channel + 1, token), (channel + 1, token + 1).
SPRAT_DEVICE int lane_channel(int lane) { return lane / 4 * 2; }
SPRAT_DEVICE int lane_token(int lane) { return lane % 4 * 2; }
constexpr int kFragmentTokens = 8;

// Writes an even channel and the next. A warp fills whole 32-byte sectors this way, with no trip
// through shared memory.
template <class Decoder>
class ChannelPairWriter {
 public:
  SPRAT_DEVICE ChannelPairWriter(const Gemm& gemm, int channel)
      : gemm_(gemm),
        channel_(channel),
        even_(ChannelEpilogue::load(gemm.epilogue, min(channel, gemm.n - 1))),
        odd_(ChannelEpilogue::load(gemm.epilogue, min(channel + 1, gemm.n - 1))) {}

  // Fragments that follow one another along the tokens, from this lane's first token.
  template <int Sums>
  SPRAT_DEVICE void write(Range tokens, const float (&sums)[Sums]) const {
    if (channel_ >= gemm_.n) return;
    if (gemm_.n % 2 == 0) {
      write_all<true>(tokens, sums);
    } else {
      write_all<false>(tokens, sums);
    }
  }

 private:
  template <bool Aligned, int Sums>
  SPRAT_DEVICE void write_all(Range tokens, const float (&sums)[Sums]) const {
    uint16_t* first = gemm_.y + int64_t{tokens.begin} * gemm_.n + channel_;
    const int rows = tokens.end - tokens.begin;
#pragma unroll
    for (int pair = 0; pair < Sums / 2; ++pair) {
      const int sum = pair / 2 * 4 + pair % 2, row = pair / 2 * kFragmentTokens + pair % 2;
      const uint32_t bits = pair_bits(Decoder::Half::round(
          {even_(sums[sum] * Decoder::kSumFactor), odd_(sums[sum + 2] * Decoder::kSumFactor)}));
      uint16_t* to = first + int64_t{row} * gemm_.n;
      if (row >= rows) continue;
      if constexpr (Aligned) {
        *reinterpret_cast<uint32_t*>(to) = bits;
      } else {
        to[0] = bits;
        if (channel_ + 1 < gemm_.n) to[1] = bits >> 16;
      }
    }
  }

  const Gemm& gemm_;
  const int channel_;
  const ChannelEpilogue even_, odd_;
};

SPRAT_DEVICE float4 fragment_at(const float* sums) { return {sums[0], sums[1], sums[2], sums[3]}; }

SPRAT_DEVICE void accumulate(float* sums, float4 fragment) {
  sums[0] += fragment.x;
  sums[1] += fragment.y;
  sums[2] += fragment.z;
  sums[3] += fragment.w;
}

}  // namespace sprat::cuda
