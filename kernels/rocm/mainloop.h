// The MFMA mainloop. A wave decodes two fragments of weights in registers, as operand A, and
// multiplies each by all the tile's tokens.
#pragma once

#include "rocm/stage.h"

namespace sprat::rocm {

// A row of a lane's stream of codes, which need not start at a word.
template <int Bits>
struct LaneRow {
  const uint32_t* stream;
  int number;

  SPRAT_DEVICE OneLane::Words word(int index) const {
    const int first = number * Bits + 4 * index, end = at_most(first + 4, (number + 1) * Bits);
    uint32_t bits = stream[first / 4] >> first % 4 * 8;
    if ((end - 1) / 4 != first / 4) bits |= stream[first / 4 + 1] << (4 - first % 4) * 8;
    return OneLane::Words{bits};
  }
};

struct LaneGroup {
  const uint8_t* record;
  int channel;

  SPRAT_DEVICE OneLane::Words zeros() const {
    return OneLane::Words{record[Record::kZerosOffset + channel]};
  }
  SPRAT_DEVICE OneLane::Words scales() const {
    return OneLane::Words{uint32_t(int8_t(record[channel]))};
  }
};

template <class Kernel, int Tokens>
class Mainloop {
  using Atom = typename Kernel::Atom;
  using Decoder = typename Kernel::Decoder;
  using Weights = WaveWeights<Kernel>;
  static constexpr int kTokenFragments = Tokens / kFragmentSide;

 public:
  using Block = Stage<Kernel, Tokens>;
  using Accumulators = typename Atom::Accumulators[kWaveFragments][kTokenFragments];

  SPRAT_DEVICE explicit Mainloop(const Gemm& gemm)
      : gemm_(gemm), lane_(thread_index() % kWaveLanes) {}

  SPRAT_DEVICE void run(const Tile& tile, Block (&stages)[2], Accumulators& accumulators) const {
    if constexpr (requires { Decoder::table(); }) Decoder::fill_table(gemm_.problem.weight);
    Weights next;
    SharedOperands<Kernel, Tokens> shared(gemm_, tile);
    next.fetch(gemm_, tile.panel, tile.first_k_tile);
    shared.fetch(tile.first_k_tile);
    for (int k_tile = tile.first_k_tile; k_tile < tile.end_k_tile; ++k_tile) {
      // All waves finished with this stage before they passed the last barrier.
      Block& stage = stages[k_tile % 2];
      shared.store(k_tile, stage);
      const Weights weights = next;
      const InputScales input_scales = load_input_scales(tile, k_tile);
      sync_cta();
      const int following = at_most(k_tile + 1, tile.end_k_tile - 1);
      next.fetch(gemm_, tile.panel, following);
      shared.fetch(following);
      multiply(stage, weights, input_scales, accumulators);
    }
  }

 private:
  struct InputScales {
    float of_fragment[kTokenFragments];
  };

  // Of this lane's tokens.
  SPRAT_DEVICE InputScales load_input_scales(const Tile& tile, int k_tile) const {
    static_assert(kFp8Block == kTileK);
    InputScales scales;
    SPRAT_UNROLL_ON_GPU for (int t = 0; t < kTokenFragments; ++t) {
      const int64_t token = at_most(tile.first_token + t * kFragmentSide + lane_ % kFragmentSide,
                                    gemm_.problem.m - 1);
      scales.of_fragment[t] = Kernel::kGroups == Groups::kFloatBlocks
                                  ? gemm_.input_block_scales[token * gemm_.layout.k_tiles + k_tile]
                                  : 1;
    }
    return scales;
  }

  SPRAT_DEVICE void multiply(const Block& stage, const Weights& weights,
                             const InputScales& input_scales, Accumulators& totals) const {
    constexpr bool kScalesAccumulators =
        Kernel::kGroups != Groups::kNone && Kernel::kGroups != Groups::kInDecoder;
    Accumulators unscaled = {};
    Accumulators& accumulators = kScalesAccumulators ? unscaled : totals;
    Decoder decoders[kWaveFragments];
    SPRAT_UNROLL_ON_GPU for (int run = 0; run < kTileRuns; run += Atom::kRows) {
      uint32_t x[kTokenFragments][Atom::kInputWords];
      SPRAT_UNROLL_ON_GPU for (int t = 0; t < kTokenFragments; ++t)
          load_inputs(x[t], stage, t, run);
      SPRAT_UNROLL_ON_GPU for (int fragment = 0; fragment < kWaveFragments; ++fragment) {
        if (is_edge_of_group(run)) {
          const LaneGroup group{record_of(stage, input_of(run)),
                                fragment_channel(fragment) + lane_ % kFragmentSide};
          decoders[fragment].load_group(gemm_.problem.weight, group);
        }
        const uint32_t* words = weights.words[fragment];
        uint32_t operand[Atom::kWeightWords];
        decode(operand, decoders[fragment], words, run);
        const uint32_t positions = words[Kernel::fragment().words() - 1] >> 8 * run;
        SPRAT_UNROLL_ON_GPU for (int t = 0; t < kTokenFragments; ++t) {
          accumulators[fragment][t] =
              Atom::multiply(accumulators[fragment][t], operand, x[t], positions);
        }
      }
      if constexpr (kScalesAccumulators) {
        if (is_edge_of_group(run + 1))
          add_scaled(totals, unscaled, record_of(stage, run * kRunInputs), input_scales);
      }
    }
  }

  // Of this lane's row, within the K tile.
  SPRAT_DEVICE int input_of(int run) const {
    return run * kRunInputs + lane_ / kFragmentSide * kRowInputs;
  }

  SPRAT_DEVICE bool is_edge_of_group(int run) const {
    if (run % kTileRuns == 0) return true;
    return Kernel::kGroups != Groups::kNone && Kernel::kGroups != Groups::kFloatBlocks &&
           (run * kRunInputs & ((1u << gemm_.group_shift) - 1)) == 0;
  }

  SPRAT_DEVICE const uint8_t* record_of(const Block& stage, int input) const {
    return reinterpret_cast<const uint8_t*>(stage.records) +
           (input >> gemm_.group_shift) * gemm_.layout.record_bytes;
  }

  SPRAT_DEVICE void load_inputs(uint32_t* to, const Block& stage, int token_fragment,
                                int run) const {
    constexpr int kRowBytes = kRowInputs * Atom::kInputBytes;
    const auto* token = reinterpret_cast<const uint8_t*>(
        stage.x[token_fragment * kFragmentSide + lane_ % kFragmentSide]);
    SPRAT_UNROLL_ON_GPU for (int row = 0; row < Atom::kRows; ++row) {
      const void* from =
          __builtin_assume_aligned(token + input_of(run + row) * Atom::kInputBytes, kRowBytes);
      __builtin_memcpy(to + row * kRowBytes / 4, from, kRowBytes);
    }
  }

  // A sparse stream holds only what is kept, so one of its rows serves two runs.
  SPRAT_DEVICE static void decode(uint32_t* operand, const Decoder& decoder, const uint32_t* words,
                                  int run) {
    constexpr int kRowSteps = kRowInputs * Atom::kInputBytes / 4;
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < Atom::kWeightWords; ++at) {
      const int step = run / Atom::kRows * Atom::kWeightWords + at;
      uint32_t word =
          decoder.operand(LaneRow<Decoder::kBits>{words, step / kRowSteps}, step % kRowSteps)[0];
      // The multiply takes signed bytes.
      if constexpr (Decoder::kOffset != 0)
        word = (word + (128 - Decoder::kOffset) * 0x01010101u) ^ 0x80808080;
      operand[at] = Atom::prepared(word);
    }
  }

  // Moves a group's accumulators to the totals.
  SPRAT_DEVICE void add_scaled(Accumulators& totals, Accumulators& group, const uint8_t* record,
                               const InputScales& input_scales) const {
    SPRAT_UNROLL_ON_GPU for (int fragment = 0; fragment < kWaveFragments; ++fragment) {
      const int first = fragment_channel(fragment) + lane_ / kFragmentSide * 4;
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
        const float scale = group_scale(record, first + at) * Decoder::kScaleFactor;
        SPRAT_UNROLL_ON_GPU for (int t = 0; t < kTokenFragments; ++t) {
          totals[fragment][t][at] = __builtin_fmaf(
              group[fragment][t][at], scale * input_scales.of_fragment[t], totals[fragment][t][at]);
          group[fragment][t][at] = 0;
        }
      }
    }
  }

  SPRAT_DEVICE float group_scale(const uint8_t* record, int channel) const {
    if constexpr (Kernel::kGroups == Groups::kMxScales) return e8m0_to_float(record[channel]);
    if constexpr (Kernel::kGroups != Groups::kHalfScales)
      return reinterpret_cast<const float*>(record)[channel];
    return half_to_float(reinterpret_cast<const uint16_t*>(record)[channel],
                         gemm_.problem.weight.quant.group_scale.element);
  }

  const Gemm& gemm_;
  const int lane_;
};

}  // namespace sprat::rocm
