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
  // Few tokens: weights are decoded in registers as they are used.
  static constexpr int kDirectTokens = Isa::kRegisters / 8;
  static constexpr int kDirectVectors = 4;
  // Many tokens: a run is decoded once into a panel in L1, and sums fill 3/4 of the registers.
  static constexpr int kPanelTokens = 6;
  static constexpr int kPanelVectors = Isa::kRegisters / 8;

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
      if (tokens_ <= kDirectTokens) {
        add_directly(run);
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

  // A narrow tile walks the strip with a stride, which the hardware does not fetch ahead well.
  SPRAT_INLINE static void prefetch_row(const Run& run, int row, int vector, int vectors) {
    constexpr int kRowsAhead = 32, kLineWords = 16;
    const uint32_t* words = run.words + (row + kRowsAhead) * kStripChannels + vector * Isa::kLanes;
    SPRAT_UNROLL for (int word = 0; word < vectors * Isa::kLanes; word += kLineWords) {
      __builtin_prefetch(words + word);
    }
  }

  SPRAT_INLINE void add_directly(const Run& run) {
    for (int vector = 0; vector < kStripVectors; vector += kDirectVectors) {
      add_tile<kDirectTokens, kDirectVectors>(run, tokens_, 0, vector,
                                              [&](int row, int step, int v) {
                                                if (step == 0 && v == 0)
                                                  prefetch_row(run, row, vector, kDirectVectors);
                                                return run.weights(row, step, vector + v);
                                              });
    }
  }

  SPRAT_INLINE void add_through_panel(const Run& run) {
    for (int vector = 0; vector < kStripVectors; vector += kPanelVectors) {
      for (int row = 0; row < run.word_rows; ++row) {
        prefetch_row(run, row, vector, kPanelVectors);
        SPRAT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Operand decoded[kWordSteps];
          SPRAT_UNROLL for (int step = 0; step < kWordSteps; ++step) {
            decoded[step] = run.weights(row, step, vector + v);
          }
          SPRAT_UNROLL for (int step = 0; step < kWordSteps; ++step) {
            panel_[row][step][v] = decoded[step];
          }
        }
      }
      for (int token = 0; token < tokens_; token += kPanelTokens) {
        add_tile<kPanelTokens, kPanelVectors>(
            run, tokens_ - token, token, vector,
            [&](int row, int step, int v) { return panel_[row][step][v]; });
      }
    }
  }

  // Adds one run to the totals of up to `Tokens` tokens and `Vectors` vectors of channels.
  template <int Tokens, int Vectors, class Weights>
  SPRAT_INLINE void add_tile(const Run& run, int tokens, int token, int vector, Weights weights) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens)
        return add_tile<Tokens - 1, Vectors>(run, tokens, token, vector, weights);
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
  Operand panel_[kBlockInputs / kWordCodes][kWordSteps][kPanelVectors];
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
