// The CPU loop, for any decoder and instruction-set traits. A thread takes a strip of channels
// through all of K, one run of inputs at a time.
#pragma once

#include "abi/table.h"
#include "cpu/output.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/tiles.h"
#include "numeric/row_tiles.h"

namespace sprat::cpu {

// `ScalesInputs` if each K tile of a token has a scale.
template <class Decoder, bool Sparse, bool ScalesInputs>
class StripGemm {
  using Isa = typename Decoder::Lanes;
  using Row = cpu::Row<typename Isa::Words, Decoder::kBits, Sparse>;
  using Accumulators = StripAccumulators<Isa, ScalesInputs>;
  using Operand = typename Isa::Operand;

  static constexpr int kStripVectors = Accumulators::kStripVectors,
                       kTileVectors = Accumulators::kTileVectors;
  static constexpr int kRowBytes = Row::kShape.bytes();
  static constexpr int kDirectTokens = Isa::kDirectTokens;
  // One token needs this many independent accumulators to cover the latency of a multiply-add.
  static constexpr int kLoneTokenVectors = 4;
  // Matrix instructions add in another order than those that few tokens take.
  static constexpr bool kRoundsByBatch =
      Accumulators::kIsFloat && (Isa::kMatrixTokens > 0 || Isa::kPairsTokens);

  struct Run {
    const uint8_t* codes;
    Decoder decoders[kStripVectors];

    // A function from a step and one of these vectors to its weights.
    template <int Vectors>
    SPRAT_INLINE auto weights(int row, int vector) const {
      prefetch_row(codes + row * kRowBytes, vector, Vectors);
      Row rows[Vectors];
      const Decoder* its = decoders + vector;
      SPRAT_UNROLL for (int v = 0; v < Vectors; ++v) {
        rows[v].load(codes + row * kRowBytes, (vector + v) * Isa::kLanes, its[v].zero_code());
      }
      return [rows, its](int step, int v)
                 __attribute__((always_inline)) { return its[v].operand(rows[v], step); };
    }
  };

 public:
  SPRAT_INLINE StripGemm(const SpratProblem& problem, int tokens)
      : problem_(problem),
        layout_(problem.weight),
        packed_(static_cast<const uint8_t*>(problem.packed)) {
    accumulators_.tokens = tokens;
  }

  void multiply(int64_t strip, const typename Isa::Input* staged, const float* block_scales) {
    const SpratWeight& weight = problem_.weight;
    [[maybe_unused]] const typename Isa::ThreadScope scope;
    const int64_t group_size = weight.quant.group_scale.group_k ? weight.quant.group_scale.group_k
                                                                : round_up(weight.k, kTileK);
    const int run_inputs = at_most(group_size, kTileK), tokens = accumulators_.tokens;
    __builtin_memset(accumulators_.totals, 0, tokens * sizeof accumulators_.totals[0]);
    const bool stays_direct = kRoundsByBatch && problem_.plan == SPRAT_BATCH_INVARIANT;

    Run run;
    for (int64_t k = 0, group = 0; k < weight.k; k += run_inputs) {
      if (k == group * group_size) load_group(run, packed_ + layout_.record_offset(strip, group++));
      run.codes = packed_ + layout_.row_offset(strip, k / kRowInputs);
      accumulators_.x = staged + k / kTileK * tokens * kTileK + k % kTileK;
      if constexpr (ScalesInputs) accumulators_.input_scales = block_scales + k / kTileK * tokens;
      accumulators_.rows = ceil_div(at_most(weight.k - k, run_inputs), kRowInputs);
      if (tokens == 1) {
        add_directly<1, kLoneTokenVectors>(run, 0);
      } else if (tokens <= kDirectTokens || stays_direct) {
        for (int token = 0; token < (stays_direct ? tokens : 1); token += kDirectTokens) {
          add_directly<kDirectTokens, kTileVectors>(run, token);
        }
      } else if constexpr (Isa::kMatrixTokens > 0) {
        add_with_matrix_unit(run);
      } else {
        add_through_panel(run);
      }
    }
  }

  void store(int64_t strip, int64_t first_token, const StagedToken* tokens) const {
    const StripWriter<Isa> writer(problem_, layout_, strip);
    for (int token = 0; token < accumulators_.tokens; ++token) {
      float values[kStripChannels];
      for (int vector = 0; vector < kStripVectors; ++vector) {
        const typename Isa::Floats accumulators =
            true_sums(accumulators_.totals[token][vector], tokens[token].sum);
        __builtin_memcpy(values + vector * Isa::kLanes, &accumulators, sizeof accumulators);
      }
      writer.write(first_token + token, tokens[token].scale, values);
    }
  }

 private:
  SPRAT_INLINE static typename Isa::Floats true_sums(typename Isa::Accumulators totals,
                                                     uint32_t input_sum) {
    if constexpr (Accumulators::kIsFloat) {
      return totals;
    } else {
      constexpr uint32_t kExcess = Decoder::kOffset - Isa::kWeightShift;
      return __builtin_convertvector(typename Isa::Ints(totals - kExcess * input_sum),
                                     typename Isa::Floats);
    }
  }

  SPRAT_INLINE void load_group(Run& run, const uint8_t* record) {
    const int element = problem_.weight.quant.group_scale.element;
    if constexpr (Accumulators::kIsFloat) {
      float scales[kStripChannels];
      for (int channel = 0; channel < kStripChannels; ++channel) {
        scales[channel] = element ? load_scale(record, element, channel) : 1;
      }
      __builtin_memcpy(accumulators_.scales, scales, sizeof scales);
    }
    for (int vector = 0; vector < kStripVectors; ++vector) {
      run.decoders[vector].load_group(problem_.weight,
                                      Group<typename Isa::Words>{record, vector * Isa::kLanes});
    }
  }

  // Asks for the weights 16 KB ahead, four pages at a time: one stream keeps too few reads in
  // flight on a server's memory.
  SPRAT_INLINE static void prefetch_row(const uint8_t* row, int vector, int vectors) {
    constexpr uintptr_t kPage = 4096, kPages = 4, kWindow = kPages * kPage;
    constexpr uintptr_t kPiece = 4 * kStripChannels, kVectorBytes = 4 * Isa::kLanes,
                        kLineBytes = 64;
    SPRAT_UNROLL for (int piece = 0; piece < kRowBytes; piece += kPiece) {
      const uintptr_t now = reinterpret_cast<uintptr_t>(row + piece);
      const uintptr_t turn = now % kWindow / kPiece;
      const uintptr_t ahead =
          (now / kWindow + 1) * kWindow + turn % kPages * kPage + turn / kPages * kPiece;
      SPRAT_UNROLL for (uintptr_t byte = 0; byte < vectors * kVectorBytes; byte += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<void*>(ahead + vector * kVectorBytes + byte), 0, 2);
      }
    }
  }

  template <int Tokens, int Vectors>
  SPRAT_INLINE void add_directly(const Run& run, int token) {
    for (int vector = 0; vector < kStripVectors; vector += Vectors) {
      accumulators_.template add_tile<Tokens, Vectors>(
          accumulators_.tokens - token, token, vector, [&](int row) __attribute__((always_inline)) {
            return run.template weights<Vectors>(row, vector);
          });
    }
  }

  // The first tile fills the panel as it goes: decoding uses pipes that multiplying leaves idle.
  SPRAT_INLINE void add_through_panel(const Run& run) {
    for (int vector = 0; vector < kStripVectors; vector += kTileVectors) {
      const auto decode_and_keep = [&](int row) __attribute__((always_inline)) {
        // Made in place: a copy would go through memory, and stall on its own stores.
        return [this, row, weights = run.template weights<kTileVectors>(row, vector)](
                   int step, int v) __attribute__((always_inline)) {
          return accumulators_.panel[row * Accumulators::kRowSteps + step][v] = weights(step, v);
        };
      };
      accumulators_.template add_tile<kDirectTokens, kTileVectors>(kDirectTokens, 0, vector,
                                                                   decode_and_keep);
      accumulators_.add_panel(kDirectTokens, vector);
    }
  }

  SPRAT_INLINE void add_with_matrix_unit(const Run& run) {
    const int skipped = accumulators_.rows_before_run();
    for (int row = 0, rows = accumulators_.rows; row < rows; ++row) {
      const auto weights = run.template weights<kStripVectors>(row, 0);
      SPRAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        // Through registers, or each store would make the compiler load the word again.
        Operand decoded[Accumulators::kRowSteps];
        SPRAT_UNROLL for (int step = 0; step < Accumulators::kRowSteps; ++step) {
          decoded[step] = weights(step, v);
        }
        SPRAT_UNROLL for (int step = 0; step < Accumulators::kRowSteps; ++step) {
          accumulators_.panel[(skipped + row) * Accumulators::kRowSteps + step][v] = decoded[step];
        }
      }
    }
    accumulators_.add_panel_on_matrix_unit();
  }

  const SpratProblem problem_;
  const Layout layout_;
  const uint8_t* const packed_;
  Accumulators accumulators_;
};

// Tiles that follow one another, and have at most kBatchTokens rows in all.
template <class Decoder, bool Sparse, bool ScalesInputs>
void multiply_tiles(const SpratProblem& problem, const SpratRowTile* tiles, int count,
                    void* workspace, const SpratContext& context) {
  const Layout layout(problem.weight);
  const int64_t k = problem.weight.k, first = tiles[0].begin, rows = tiles[count - 1].end - first;
  using Isa = typename Decoder::Lanes;
  const auto staged = [&](const SpratRowTile& tile) {
    return static_cast<typename Isa::Input*>(workspace) +
           (tile.begin - first) * round_up(k, kTileK);
  };
  const auto block_scales = [&](const SpratRowTile& tile) {
    return static_cast<float*>(workspace) + staged_input_bytes(problem) / sizeof(float) +
           (tile.begin - first) * ceil_div(k, kTileK);
  };
  StagedToken tokens[kBatchTokens];
  parallel_each(context, rows, k, [&](int64_t row) {
    const SpratRowTile* tile = tiles;
    while (tile->end <= first + row) ++tile;
    const int place = first + row - tile->begin, size = tile->end - tile->begin;
    auto* to = staged(*tile) + place * kTileK;
    if constexpr (Decoder::kOffset != 0) {
      tokens[row] = stage_integers<Isa>(problem, first + row, to, size);
    } else {
      tokens[row] = stage_floats<Isa>(problem, first + row, to, size, Decoder::kInputFactor,
                                      ScalesInputs ? block_scales(*tile) + place : nullptr);
    }
  });
  // Tiles go fastest, so that each thread gets a like part of large ones and of small ones.
  parallel_each(
      context, layout.strips * count, k * rows / count * kStripChannels, [&](int64_t index) {
        const SpratRowTile& tile = tiles[index % count];
        StripGemm<Decoder, Sparse, ScalesInputs> loop(
            problem_of_expert(problem, tile.expert, layout.bytes()), tile.end - tile.begin);
        loop.multiply(index / count, staged(tile), block_scales(tile));
        loop.store(index / count, tile.begin, tokens + tile.begin - first);
      });
}

template <class Decoder, bool Sparse = false, bool ScalesInputs = false>
void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
  const SpratRouting& routing = problem.routing;
  if (routing.tile_rows == 0) {
    require(problem.m <= INT32_MAX, "a call takes fewer than 2^31 tokens");
    for (int64_t first = 0; first < problem.m; first += kBatchTokens) {
      const SpratRowTile tile{0, int(first), int(at_most(problem.m, first + kBatchTokens))};
      multiply_tiles<Decoder, Sparse, ScalesInputs>(problem, &tile, 1, workspace, context);
    }
    return;
  }
  const SpratRowTile* const end = routing.tiles + *routing.tile_count;
  for (const SpratRowTile *first = routing.tiles, *next = first; first < end; first = next) {
    while (next < end && next->end - first->begin <= kBatchTokens) ++next;
    multiply_tiles<Decoder, Sparse, ScalesInputs>(problem, first, next - first, workspace, context);
  }
}

}  // namespace sprat::cpu
