// One K tile on its way to the multiply. It is fetched into registers a step ahead. The weights
// stay there; x and the group records, which all waves need, then go to shared memory.
#pragma once

#include "rocm/formats.h"
#include "rocm/gemm.h"

namespace sprat::rocm {

constexpr int kWaveFragments = kPanelFragments * kWaveLanes / kThreads;

using Piece = Vector<uint32_t, 4>;  // One wide load.

template <class Kernel, int Tokens>
struct Stage {
  static constexpr int kRowPieces = kTileK * Kernel::Atom::kInputBytes / sizeof(Piece);

  Piece x[Tokens][kRowPieces + 1];  // The spare one puts each token in other banks.
  Piece records[kTileRuns * kPanelChannels * sizeof(float) / sizeof(Piece)];
};

// The first channel, within its panel, of one of this wave's fragments.
SPRAT_DEVICE int fragment_channel(int fragment) {
  return (thread_index() / kWaveLanes * kWaveFragments + fragment) * kFragmentSide;
}

template <class Kernel>
struct WaveWeights {
  uint32_t words[kWaveFragments][Kernel::fragment().words()];

  SPRAT_DEVICE void fetch(const Gemm& gemm, int panel, int k_tile) {
    constexpr FragmentShape kShape = Kernel::fragment();
    SPRAT_UNROLL_ON_GPU for (int fragment = 0; fragment < kWaveFragments; ++fragment) {
      const int channel = panel * kPanelChannels + fragment_channel(fragment);
      const auto* from = reinterpret_cast<const uint32_t*>(
          gemm.packed() + gemm.layout.fragment_offset(channel, k_tile));
      // The compiler merges each plane's words into one load.
      SPRAT_UNROLL_ON_GPU for (int word = 0; word < kShape.words(); ++word) {
        words[fragment][word] = from[kShape.word_offset(word, thread_index() % kWaveLanes) / 4];
      }
    }
  }
};

template <class Kernel, int Tokens>
class SharedOperands {
  using Target = Stage<Kernel, Tokens>;
  static constexpr int kRowPieces = Target::kRowPieces, kTokensAtOnce = kThreads / kRowPieces;
  static constexpr int kTurns = ceil_div(Tokens, kTokensAtOnce);
  static constexpr int kInputBytes = Kernel::Atom::kInputBytes;

 public:
  SPRAT_DEVICE SharedOperands(const Gemm& gemm, const Tile& tile) : gemm_(gemm), tile_(tile) {}

  // It has no branch, after which the compiler would wait for the loads at once.
  SPRAT_DEVICE void fetch(int k_tile) {
    SPRAT_UNROLL_ON_GPU for (int turn = 0; turn < kTurns; ++turn) {
      // These GPUs load from any address, so x is never copied to align it.
      x_[turn] = load_vector<Piece>(is_whole(k_tile) ? source(k_tile, turn) : gemm_.packed());
    }
    if constexpr (Kernel::kGroups != Groups::kNone) {
      const int64_t offset =
          gemm_.layout.record_offset(tile_.panel, k_tile * kTileK >> gemm_.group_shift);
      record_ = reinterpret_cast<const Piece*>(
          gemm_.packed() + offset)[at_most(thread_index(), record_pieces() - 1)];
    }
  }

  SPRAT_DEVICE void store(int k_tile, Target& stage) const {
    SPRAT_UNROLL_ON_GPU for (int turn = 0; turn < kTurns; ++turn) {
      const int64_t bytes = gemm_.problem.weight.k * kInputBytes - byte_of(k_tile);
      Piece piece = is_whole(k_tile)
                        ? x_[turn]
                        : end_of_row(source(k_tile, turn), at_most(bytes, int{sizeof(Piece)}));
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) piece[at] =
          Kernel::Atom::prepared(piece[at]);
      if (kTokensAtOnce <= Tokens || row_of(turn) < Tokens)
        stage.x[row_of(turn)][thread_index() % kRowPieces] = piece;
    }
    if (Kernel::kGroups != Groups::kNone && thread_index() < record_pieces())
      stage.records[thread_index()] = record_;
  }

 private:
  SPRAT_DEVICE static int row_of(int turn) {
    return turn * kTokensAtOnce + thread_index() / kRowPieces;
  }
  SPRAT_DEVICE static int64_t byte_of(int k_tile) {
    return (int64_t{k_tile} * kRowPieces + thread_index() % kRowPieces) * sizeof(Piece);
  }

  // If not, what was fetched is a placeholder, and x is read when it is stored.
  SPRAT_DEVICE bool is_whole(int k_tile) const { return k_tile < gemm_.problem.weight.k / kTileK; }

  // Rows past the last token repeat it. Their accumulators are dropped.
  SPRAT_DEVICE const uint8_t* source(int k_tile, int turn) const {
    const SpratProblem& problem = gemm_.problem;
    const int64_t token = at_most(tile_.first_token + row_of(turn), problem.m - 1);
    return static_cast<const uint8_t*>(problem.x) + token * problem.x_stride * kInputBytes +
           byte_of(k_tile);
  }

  SPRAT_DEVICE int record_pieces() const {
    return at_least(kTileK >> gemm_.group_shift, 1) * gemm_.layout.record_bytes / sizeof(Piece);
  }

  // Filled out with zeros.
  SPRAT_DEVICE static Piece end_of_row(const uint8_t* from, int bytes) {
    unsigned __int128 bits = 0;
    while (bytes > 0) bits = bits << 8 | from[--bytes];
    return bits_as<Piece>(bits);
  }

  const Gemm& gemm_;
  const Tile& tile_;
  Piece x_[kTurns], record_ = {};
};

}  // namespace sprat::rocm
