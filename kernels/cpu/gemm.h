// The CPU loop, for any instruction-set traits.
//
// A thread takes a strip of channels through all of K, one run of inputs at a time. A run lies
// within one group, so its weights are used as exact integers and its sum is scaled once, in fp32.
#pragma once

#include "cpu/float_lanes.h"
#include "cpu/layout.h"
#include "cpu/parallel.h"
#include "cpu/paths.h"
#include "numeric/epilogue.h"

#define SPRAT_UNROLL _Pragma("GCC unroll 8")

namespace sprat::cpu {

template <class Isa>
class StripGemm {
  using Sums = typename Isa::Sums;
  using Operand = typename Isa::Operand;
  using Input = typename Isa::Input;

  static constexpr int kStripVectors = kStripChannels / Isa::kLanes;
  static constexpr int kWordSteps = kWordCodes / Isa::kOperandDepth;
  // Up to this many tokens, weights are decoded in registers as they are used. For more, a run is
  // decoded once into a panel that stays in L1.
  static constexpr int kDirectTokens = Isa::kMatrixTokens ? 2 : 4;
  // The sums of a full tile take 3/4 of the registers.
  static constexpr int kTileTokens = 6;
  static constexpr int kTileVectors = Isa::kRegisters / 8;
  // One token needs this many independent sums to cover the latency of a multiply-add.
  static constexpr int kLoneTokenVectors = 4;

  struct Run {
    const uint32_t* words;
    const Input* x;
    int word_rows;
    Sums scales[kStripVectors];
    typename Isa::Zeros zeros[kStripVectors];

    SPRAT_INLINE Operand weights(int row, int step, int vector) const {
      const uint32_t* from = words + row * kStripChannels + vector * Isa::kLanes;
      return Isa::decode(load_vector<typename Isa::Words>(from), zeros[vector], step);
    }
  };

 public:
  SPRAT_INLINE StripGemm(const SpratProblem& problem, const Input* staged, int tokens)
      : problem_(problem), staged_(staged), tokens_(tokens) {}

  void compute(int64_t strip, int64_t first_token) {
    const SpratWeight& weight = problem_.weight;
    const Layout layout(weight);
    [[maybe_unused]] const typename Isa::ThreadScope scope;
    const auto* packed = static_cast<const uint8_t*>(problem_.packed);
    const int64_t group_size =
        weight.group_size ? weight.group_size : round_up(weight.k, kBlockInputs);
    const int run_inputs = at_most(group_size, kBlockInputs);
    __builtin_memset(totals_, 0, tokens_ * sizeof totals_[0]);

    Run run;
    for (int64_t k = 0, group = 0; k < weight.k; k += run_inputs) {
      if (k == group * group_size) load_group(run, packed + layout.record_offset(strip, group++));
      run.words =
          reinterpret_cast<const uint32_t*>(packed) + layout.word_index(strip, k / kWordCodes);
      run.x = staged_ + k / kBlockInputs * tokens_ * kBlockInputs + k % kBlockInputs;
      run.word_rows = ceil_div(at_most(weight.k - k, run_inputs), kWordCodes);
      if (tokens_ == 1) {
        add_directly<1, kLoneTokenVectors>(run);
      } else if (tokens_ <= kDirectTokens) {
        add_directly<kDirectTokens, kTileVectors>(run);
      } else if constexpr (Isa::kMatrixTokens > 0) {
        add_with_matrix_unit(run);
      } else {
        add_through_panel(run);
      }
    }
    store(strip * kStripChannels, first_token);
  }

 private:
  SPRAT_INLINE void load_group(Run& run, const uint8_t* record) const {
    float scales[kStripChannels];
    int32_t zeros[kStripChannels];
    const int element = problem_.weight.scale_element;
    const bool zero_point = problem_.weight.zero_point;
    for (int channel = 0; channel < kStripChannels; ++channel) {
      scales[channel] = load_float(record, element, channel);
    }
    for (int channel = 0; channel < kStripChannels; ++channel) {
      zeros[channel] = zero_point ? record[Record::kZerosOffset + channel] : kInt4Midpoint;
    }
    for (int vector = 0; vector < kStripVectors; ++vector) {
      const int channel = vector * Isa::kLanes;
      run.scales[vector] = load_vector<Sums>(scales + channel);
      run.zeros[vector] = Isa::prepare_zeros(load_vector<typename Isa::Ints>(zeros + channel));
    }
  }

  // Asks for the weights 16 KB ahead, four pages at a time: one stream keeps too few reads in
  // flight on a server's memory.
  SPRAT_INLINE static void prefetch_row(const Run& run, int row, int vector, int vectors) {
    constexpr uintptr_t kPage = 4096, kPages = 4, kWindow = kPages * kPage;
    constexpr uintptr_t kRowBytes = 4 * kStripChannels, kLineBytes = 64;
    const uintptr_t now = reinterpret_cast<uintptr_t>(run.words + row * kStripChannels);
    const uintptr_t turn = now % kWindow / kRowBytes;
    const uintptr_t ahead =
        (now / kWindow + 1) * kWindow + turn % kPages * kPage + turn / kPages * kRowBytes;
    SPRAT_UNROLL for (uintptr_t byte = 0; byte < vectors * sizeof(Sums); byte += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead + vector * sizeof(Sums) + byte), 0, 2);
    }
  }

  template <int Tokens, int Vectors>
  SPRAT_INLINE void add_directly(const Run& run) {
    for (int vector = 0; vector < kStripVectors; vector += Vectors) {
      add_tile<Tokens, Vectors>(run, tokens_, 0, vector, [&](int row, int step, int v) {
        if (step == 0 && v == 0) prefetch_row(run, row, vector, Vectors);
        return run.weights(row, step, vector + v);
      });
    }
  }

  // The first tile fills the panel as it goes: decoding uses pipes that multiplying leaves idle.
  SPRAT_INLINE void add_through_panel(const Run& run) {
    for (int vector = 0; vector < kStripVectors; vector += kTileVectors) {
      add_tile<kDirectTokens, kTileVectors>(
          run, kDirectTokens, 0, vector, [&](int row, int step, int v) {
            if (step == 0 && v == 0) prefetch_row(run, row, vector, kTileVectors);
            return panel_[row][step][v] = run.weights(row, step, vector + v);
          });
      for (int token = kDirectTokens; token < tokens_; token += kTileTokens) {
        add_tile<kTileTokens, kTileVectors>(
            run, tokens_ - token, token, vector,
            [&](int row, int step, int v) { return panel_[row][step][v]; });
      }
    }
  }

  SPRAT_INLINE void add_with_matrix_unit(const Run& run) {
    static_assert(kTileVectors == kStripVectors);
    for (int row = 0; row < run.word_rows; ++row) {
      prefetch_row(run, row, 0, kStripVectors);
      SPRAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        // Through registers, or each store would make the compiler load the word again.
        Operand decoded[kWordSteps];
        SPRAT_UNROLL for (int step = 0; step < kWordSteps; ++step) {
          decoded[step] = run.weights(row, step, v);
        }
        SPRAT_UNROLL for (int step = 0; step < kWordSteps; ++step) {
          panel_[row][step][v] = decoded[step];
        }
      }
    }
    // The unit reads whole matrices. x is zero past K, but stale memory might hold NaN.
    const int rows = round_up(run.word_rows, Isa::kMatrixInputs / kWordCodes);
    for (int row = run.word_rows; row < rows; ++row) {
      __builtin_memset(panel_[row], 0, sizeof panel_[0]);
    }
    // Each matrix of sums is scaled a turn late, while the unit works on the next.
    constexpr int kRows = Isa::kMatrixTokens;
    Sums sums[2][kRows][kStripVectors];
    const int turns = ceil_div(tokens_, kRows);
    for (int turn = 0; turn <= turns; ++turn) {
      const Input* x = run.x + turn * kRows * kBlockInputs;
      if (turn < turns) Isa::multiply_matrices(sums[turn % 2], x, panel_[0][0], rows * kWordCodes);
      if (turn == 0) continue;
      const int first = (turn - 1) * kRows;
      for (int t = 0; t < at_most(tokens_ - first, kRows); ++t) {
        SPRAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          __builtin_prefetch(x + (kRows + t) * kBlockInputs + v * Isa::kMatrixInputs);
          totals_[first + t][v] += sums[1 - turn % 2][t][v] * run.scales[v];
        }
      }
    }
  }

  // Adds one run to the totals of up to `Tokens` tokens and `Vectors` vectors of channels.
  template <int Tokens, int Vectors, class Weights>
  SPRAT_INLINE void add_tile(const Run& run, int tokens, int token, int vector, Weights weights) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens) {
        return add_tile<Tokens - 1, Vectors>(run, tokens, token, vector, weights);
      }
    }
    Sums sums[Tokens][Vectors] = {};
    const Input* x = run.x + token * kBlockInputs;
    for (int row = 0; row < run.word_rows; ++row, x += kWordCodes) {
      SPRAT_UNROLL for (int step = 0; step < kWordSteps; ++step) {
        Operand operands[Vectors];
        SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) operands[v] = weights(row, step, v);
        SPRAT_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Input* input = x + t * kBlockInputs + step * Isa::kOperandDepth;
          SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[t][v] = Isa::multiply_add(sums[t][v], operands[v], input);
            keep_in_order(sums[t][v]);
          }
        }
      }
    }
    SPRAT_UNROLL for (int t = 0; t < Tokens; ++t) {
      SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
        totals_[token + t][vector + v] += sums[t][v] * run.scales[vector + v];
      }
    }
  }

  SPRAT_INLINE void store(int64_t first_channel, int64_t first_token) const {
    const int64_t n = problem_.weight.n;
    const int channels = at_most(n - first_channel, kStripChannels), element = problem_.element;
    ChannelEpilogue finish[kStripChannels];
    for (int channel = 0; channel < channels; ++channel) {
      finish[channel] = ChannelEpilogue::load(problem_.epilogue, first_channel + channel);
    }
    for (int token = 0; token < tokens_; ++token) {
      const auto* totals = reinterpret_cast<const float*>(totals_[token]);
      const int64_t first = (first_token + token) * n + first_channel;
      for (int channel = 0; channel < channels; ++channel) {
        store_float(problem_.y, element, first + channel, finish[channel](totals[channel]));
      }
    }
  }

  const SpratProblem problem_;
  const Input* const staged_;
  const int tokens_;
  Operand panel_[kBlockInputs / kWordCodes][kWordSteps][kTileVectors];
  Sums totals_[kBatchTokens][kStripVectors];
};

template <class Isa>
void stage_token(const SpratProblem& problem, int64_t token, typename Isa::Input* to,
                 int64_t block_stride) {
  const int element = problem.element;
  for (int64_t k = 0; k < problem.weight.k; k += kBlockInputs, to += block_stride) {
    const int inputs = at_most(problem.weight.k - k, kBlockInputs);
    const int64_t first = token * problem.x_stride + k;
    for (int i = 0; i < inputs; ++i) to[i] = Isa::stage(problem.x, element, first + i);
    for (int i = inputs; i < kBlockInputs; ++i) to[i] = 0;
  }
}

template <class Isa>
void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  auto* staged = static_cast<typename Isa::Input*>(workspace);
  const int64_t k = problem.weight.k;
  for (int64_t first = 0; first < problem.m; first += kBatchTokens) {
    const int tokens = at_most(problem.m - first, kBatchTokens);
    parallel_each(context, tokens, k, [&](int64_t token) {
      stage_token<Isa>(problem, first + token, staged + token * kBlockInputs,
                       tokens * kBlockInputs);
    });
    parallel_each(
        context, Layout(problem.weight).strips, k * tokens * kStripChannels,
        [&](int64_t strip) { StripGemm<Isa>(problem, staged, tokens).compute(strip, first); });
  }
}

}  // namespace sprat::cpu
