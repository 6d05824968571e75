// From accumulators to y.
#pragma once

#include "cuda/common/gemm.h"
#include "cuda/common/halves.cuh"
#include "numeric/epilogue.h"

namespace sprat::cuda {

// A lane's place in an accumulator fragment of 16 channels and 8 tokens. It holds four
// accumulators: (channel, token), (channel, token + 1), (channel + 1, token), (channel + 1, token +
// 1).
SPRAT_DEVICE int lane_channel(int lane) { return lane / 4 * 2; }
SPRAT_DEVICE int lane_token(int lane) { return lane % 4 * 2; }
constexpr int kFragmentTokens = 8;

// A lane's outputs are pairs of channels, two to a fragment. This is a pair's token, from the
// first.
SPRAT_DEVICE int row_of(int pair) { return pair / 2 * kFragmentTokens + pair % 2; }

// Where those pairs go, if they are aligned words of y.
struct PairColumn {
  uint16_t* first;
  int stride, rows;

  template <int Pairs>
  SPRAT_DEVICE void store_all(const uint32_t (&pairs)[Pairs], int first_pair = 0) const {
#pragma unroll
    for (int pair = first_pair; pair < first_pair + Pairs; ++pair) {
      // Streaming, or y would push x out of L2.
      if (row_of(pair) < rows)
        __stcs(reinterpret_cast<uint32_t*>(at(pair)), pairs[pair - first_pair]);
    }
  }
  SPRAT_DEVICE uint16_t* at(int pair) const {
    // As assembly, or the compiler spends six instructions on it.
    uint16_t* place;
    asm("mad.wide.u32 %0, %1, %2, %3;"
        : "=l"(place)
        : "r"(stride), "r"(2 * row_of(pair)), "l"(first));
    return place;
  }
};

// Registers have no indices, so a search finds the lot that starts at `first`.
template <int Begin, int End, class Accumulator, int Lot>
SPRAT_DEVICE void copy_lot(auto accumulator_at, int first, Accumulator (&lot)[Lot]) {
  if constexpr (End - Begin > Lot) {
    constexpr int kMiddle = Begin + (End - Begin) / Lot / 2 * Lot;
    if (first < kMiddle) return copy_lot<Begin, kMiddle>(accumulator_at, first, lot);
    copy_lot<kMiddle, End>(accumulator_at, first, lot);
  } else {
#pragma unroll
    for (int at = 0; at < Lot; ++at) {
      // As assembly, so that the compiler makes neither selects nor an array in memory of it.
      uint32_t bits = bits_as<uint32_t>(accumulator_at(Begin + at));
      asm volatile("" : "+r"(bits));
      lot[at] = bits_as<Accumulator>(bits);
    }
  }
}

// Calls `visit` with each lot of accumulators, its column and the index of its first, from a loop
// that is not unrolled. Unrolled, activations are most of a kernel's code and time to compile.
template <int Columns, class Accumulator, int Count>
SPRAT_DEVICE void for_each_lot(const Accumulator (*accumulators)[Count], auto visit) {
  constexpr int kLot = Count % 16 ? Count : 16;
  const auto accumulator_at = [&](int index) { return accumulators[index / Count][index % Count]; };
#pragma unroll 1
  for (int first = 0; first < Columns * Count; first += kLot) {
    Accumulator lot[kLot];
    copy_lot<0, Columns * Count>(accumulator_at, first, lot);
    visit(Columns == 1 ? 0 : first / Count, Columns == 1 ? first : first % Count, lot);
  }
}

// A decoder for 16-bit inputs may serve formats with them and without.
template <class Decoder>
SPRAT_DEVICE bool has_token_scales_of(const Gemm& gemm) {
  return Decoder::kTokenScales && (!is_half(Decoder::Atom::kInput) || gemm.has_token_scales);
}

// Of an even row and the next, straight from global memory.
template <class Decoder>
SPRAT_DEVICE float2 load_token_scales(const Gemm& gemm, Range tokens, int row) {
  if (!has_token_scales_of<Decoder>(gemm)) return {1, 1};
  const float* scales = gemm.epilogue.token_scales;
  return {scales[min(tokens.begin + row, tokens.end - 1)],
          scales[min(tokens.begin + row + 1, tokens.end - 1)]};
}

// Writes an even channel and the next, or the one output of a gate and its up. A warp fills whole
// 32-byte sectors this way, with no trip through shared memory.
template <class Decoder>
class ChannelPairWriter {
  using Atom = typename Decoder::Atom;

 public:
  SPRAT_DEVICE ChannelPairWriter(const Gemm& gemm, int expert, int channel)
      : gemm_(gemm),
        channel_(channel),
        even_(load(gemm, expert, channel)),
        odd_(load(gemm, expert, channel + 1)) {}

  // Fragments that follow one another along the tokens, from this lane's first token.
  // `token_scales` gives those of an even row and the next.
  template <int Accumulators>
  SPRAT_DEVICE void write(Range tokens,
                          const typename Atom::Accumulator (&accumulators)[Accumulators],
                          auto token_scales) const {
    if (gemm_.is_plain) return write_plain(tokens, accumulators, token_scales);
    if (gemm_.is_swiglu) return write_swiglu(tokens, accumulators, token_scales);
    write_lots<1>(tokens, &accumulators, [&](int) { return *this; }, token_scales);
  }

  // Several such columns, each of which has its own writer. They share one copy of the long path.
  template <int Columns, int Accumulators>
  SPRAT_DEVICE static void write_columns(
      const Gemm& gemm, Range tokens,
      const typename Atom::Accumulator (*accumulators)[Accumulators], auto writer_of,
      auto token_scales) {
    // A path of its own, since each jump over the other's long code waits for instructions.
    if (gemm.is_plain) {
#pragma unroll
      for (int column = 0; column < Columns; ++column)
        writer_of(column).write_plain(tokens, accumulators[column], token_scales);
      return;
    }
    write_lots<Columns>(tokens, accumulators, writer_of, token_scales);
  }

 private:
  template <int Columns, int Accumulators>
  SPRAT_DEVICE static void write_lots(
      Range tokens, const typename Atom::Accumulator (*accumulators)[Accumulators], auto writer_of,
      auto token_scales) {
    for_each_lot<Columns>(accumulators, [&](int column, int first, const auto& lot) {
      const int row = row_of(first / 2);
      writer_of(column).write_general({tokens.begin + row, tokens.end}, lot,
                                      [&](int later) { return token_scales(row + later); });
    });
  }

  template <int Accumulators>
  SPRAT_DEVICE void write_plain(Range tokens,
                                const typename Atom::Accumulator (&accumulators)[Accumulators],
                                auto token_scales) const {
    if (channel_ >= gemm_.n) return;
    // In lots, so that the first stores drain while the rest are worked out.
    constexpr int kLot = Accumulators % 32 ? Accumulators : 32;
    const PairColumn column{gemm_.y + int64_t{tokens.begin} * gemm_.n + channel_, gemm_.n,
                            tokens.end - tokens.begin};
#pragma unroll
    for (int first = 0; first < Accumulators; first += kLot) {
      uint32_t pairs[kLot / 2];
      finish<true>(
          tokens, accumulators + first,
          [&](int row) { return token_scales(row_of(first / 2) + row); }, pairs);
      column.store_all(pairs, first / 2);
    }
  }

  // The general path's results, in under half of its instructions.
  template <int Accumulators>
  SPRAT_DEVICE void write_swiglu(Range tokens,
                                 const typename Atom::Accumulator (&accumulators)[Accumulators],
                                 auto token_scales) const {
    if (channel_ >= gemm_.n) return;
    const int stride = gemm_.n / 2, element = writes_bf16() ? SPRAT_BF16 : SPRAT_FP16;
    const PairColumn column{gemm_.y + int64_t{tokens.begin} * stride + channel_ / 2, stride,
                            tokens.end - tokens.begin};
    const bool has_token_scales = has_token_scales_of<Decoder>(gemm_);
#pragma unroll
    for (int at = 0; at < Accumulators; at += 4) {
      const int row = row_of(at / 2);
      const float2 scales = has_token_scales ? token_scales(row) : float2{1, 1};
      const auto output = [&](int gate, float scale) {
        return swiglu(even_(accumulators[gate], scale), odd_(accumulators[gate + 2], scale));
      };
      const uint32_t two_tokens =
          round_pair({output(at, scales.x), output(at + 1, scales.y)}, element);
      if (row < column.rows) __stcs(column.at(at / 2), uint16_t(two_tokens));
      if (row + 1 < column.rows) __stcs(column.at(at / 2 + 1), uint16_t(two_tokens >> 16));
    }
  }

  template <int Accumulators>
  SPRAT_DEVICE void write_general(Range tokens,
                                  const typename Atom::Accumulator (&accumulators)[Accumulators],
                                  auto token_scales) const {
    if (channel_ >= gemm_.n || tokens.begin >= tokens.end) return;
    uint32_t pairs[Accumulators / 2];
    finish<false>(tokens, accumulators, token_scales, pairs);
    store(tokens, pairs);
  }

  template <bool IsPlain, int Pairs>
  SPRAT_DEVICE void finish(Range tokens, const typename Atom::Accumulator* accumulators,
                           auto token_scales, uint32_t (&pairs)[Pairs]) const {
    const bool has_token_scales = has_token_scales_of<Decoder>(gemm_);
    float values[2 * Pairs];
#pragma unroll
    for (int at = 0; at < 2 * Pairs; at += 4) {
      const float2 scales = has_token_scales ? token_scales(row_of(at / 2)) : float2{1, 1};
      values[at] = even_(accumulators[at], scales.x);
      values[at + 1] = odd_(accumulators[at + 2], scales.x);
      values[at + 2] = even_(accumulators[at + 1], scales.y);
      values[at + 3] = odd_(accumulators[at + 3], scales.y);
    }
    if constexpr (!IsPlain) {
      if (is_transposed(gemm_)) add_token_biases(tokens, values);
      activate_or_gate(gemm_.epilogue, values);
    }
    if (writes_bf16()) {
      round_all<Bf16>(values, pairs);
    } else {
      round_all<Fp16>(values, pairs);
    }
  }

  template <int Pairs>
  SPRAT_DEVICE void store(Range tokens, const uint32_t (&pairs)[Pairs]) const {
    if (is_transposed(gemm_)) return store_transposed(tokens, pairs);
    const int is_gated = gemm_.epilogue.gate.is_on, stride = gemm_.n >> is_gated;
    const PairColumn to{gemm_.y + int64_t{tokens.begin} * stride + (channel_ >> is_gated), stride,
                        tokens.end - tokens.begin};
    if (gemm_.n % 2 == 0 && !is_gated) return to.store_all(pairs);
    const bool has_odd = channel_ + 1 < gemm_.n && !is_gated;
#pragma unroll
    for (int pair = 0; pair < Pairs; ++pair) {
      uint16_t* const place = to.at(pair);
      if (row_of(pair) < to.rows) place[0] = pairs[pair];
      if (row_of(pair) < to.rows && has_odd) place[1] = pairs[pair] >> 16;
    }
  }

  SPRAT_DEVICE bool writes_bf16() const {
    return is_half(Atom::kInput) ? Atom::kInput == SPRAT_BF16 : gemm_.bf16;
  }

  SPRAT_DEVICE static bool is_transposed(const Gemm& gemm) {
    return Atom::kSparse && is_fp8(Atom::kInput) && gemm.epilogue.transposed;
  }

  SPRAT_DEVICE static ChannelEpilogue load(const Gemm& gemm, int expert, int channel) {
    return ChannelEpilogue::load(is_transposed(gemm) ? SpratEpilogue{} : gemm.epilogue,
                                 Decoder::kChannelScales ? gemm.channel_scales_of(expert) : nullptr,
                                 Decoder::kAccumulatorFactor, min(channel, gemm.n - 1),
                                 int64_t{expert} * gemm.n);
  }

  template <class Half, int Pairs>
  SPRAT_DEVICE static void round_all(const float* values, uint32_t (&pairs)[Pairs]) {
#pragma unroll
    for (int at = 0; at < Pairs; ++at) {
      pairs[at] = pair_bits(Half::round({values[2 * at], values[2 * at + 1]}));
    }
  }

  template <int Accumulators>
  SPRAT_DEVICE void add_token_biases(Range tokens, float (&values)[Accumulators]) const {
    if (!gemm_.epilogue.bias) return;
#pragma unroll
    for (int pair = 0; pair < Accumulators / 2; ++pair) {
      const int token = min(tokens.begin + row_of(pair), tokens.end - 1);
      const float bias = static_cast<const float*>(gemm_.epilogue.bias)[token];
      values[2 * pair] += bias, values[2 * pair + 1] += bias;
    }
  }

  template <int Pairs>
  SPRAT_DEVICE void store_transposed(Range tokens, const uint32_t (&pairs)[Pairs]) const {
    const bool aligned = (gemm_.m | tokens.begin | tokens.end) % 2 == 0;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      uint16_t* first = gemm_.y + int64_t{channel_ + odd} * gemm_.m + tokens.begin;
      const int rows = channel_ + odd < gemm_.n ? tokens.end - tokens.begin : 0;
#pragma unroll
      for (int pair = 0; pair < Pairs; pair += 2) {
        const uint32_t two_tokens =
            __byte_perm(pairs[pair], pairs[pair + 1], odd ? 0x7632 : 0x5410);
        const int row = row_of(pair);
        if (aligned && row < rows) *reinterpret_cast<uint32_t*>(first + row) = two_tokens;
        if (!aligned && row < rows) first[row] = two_tokens;
        if (!aligned && row + 1 < rows) first[row + 1] = two_tokens >> 16;
      }
    }
  }

  const Gemm& gemm_;
  const int channel_;
  const ChannelEpilogue even_, odd_;
};

// Partial accumulators travel as their bits, and are added in their own type: integers stay exact.
template <class Accumulator>
SPRAT_DEVICE uint4 fragment_at(const Accumulator* accumulators) {
  return {bits_as<uint32_t>(accumulators[0]), bits_as<uint32_t>(accumulators[1]),
          bits_as<uint32_t>(accumulators[2]), bits_as<uint32_t>(accumulators[3])};
}

template <class Accumulator>
SPRAT_DEVICE void accumulate(Accumulator* accumulators, uint4 fragment) {
#pragma unroll
  for (int at = 0; at < 4; ++at) accumulators[at] += bits_as<Accumulator>(word_of(fragment, at));
}

}  // namespace sprat::cuda
