// 2:4 sparsity: two of every four inputs are kept. A quad's positions are a nibble, with the index
// of the first that is kept in its low two bits, and the greater index of the second in its high.
#pragma once

#include "abi/sprat.h"
#include "numeric/epilogue.h"
#include "numeric/token_scale.h"

namespace sprat {

// The first two: what padding has.
constexpr uint32_t kFirstPositions = 0x4;

// A quad of activations, sparsified. Of equals, the earlier is kept.
struct KeptPair {
  float first, second;
  uint32_t positions;
  uint32_t largest;  // For TokenScale. It is infinity or NaN if any of the four was.

  SPRAT_INLINE KeptPair(const SpratSparseActivations& job, float (&quad)[4]) {
    const auto size = [](float value) { return bits_as<uint32_t>(value) & 0x7fffffff; };
    uint32_t any = 0;
    float rank[4];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      any = at_least(any, size(quad[at]));
      if (job.relu2) quad[at] = relu(quad[at]) * relu(quad[at]);
      rank[at] = job.by_magnitude ? __builtin_fabsf(quad[at]) : quad[at];
    }
    bool kept[4];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      int above = 0;
      SPRAT_UNROLL_ON_GPU for (int other = 0; other < 4; ++other) {
        if (other != at) above += other < at ? !(rank[at] > rank[other]) : rank[other] > rank[at];
      }
      kept[at] = above < 2;
    }
    const bool finite = any < 0x7f800000;
    first = kept[0] ? quad[0] : kept[1] ? quad[1] : quad[2];
    second = kept[3] ? quad[3] : kept[2] ? quad[2] : quad[1];
    positions = !finite ? kFirstPositions
                        : (kept[0]   ? 0
                           : kept[1] ? 1
                                     : 2) |
                              (kept[3]   ? 3
                               : kept[2] ? 2
                                         : 1)
                                  << 2;
    largest = finite ? at_least(size(first), size(second)) : any;
  }
};

// Eight inputs of a token. Those past the end of the token, or past the last token, are zeros.
class KeptRow {
 public:
  SPRAT_INLINE KeptRow(const SpratSparseActivations& job, int64_t token, int64_t row)
      : low_(prune(job, token, 8 * row)), high_(prune(job, token, 8 * row + 4)) {}

  SPRAT_INLINE uint32_t largest() const { return at_least(low_.largest, high_.largest); }
  SPRAT_INLINE uint8_t positions() const { return low_.positions | high_.positions << 4; }

  SPRAT_INLINE uint32_t codes(const TokenScale& scale, int element) const {
    const auto pair = [&](const KeptPair& kept) {
      return uint32_t(scale.code(kept.first, element) | scale.code(kept.second, element) << 8);
    };
    return pair(low_) | pair(high_) << 16;
  }

 private:
  SPRAT_INLINE static KeptPair prune(const SpratSparseActivations& job, int64_t token,
                                     int64_t first) {
    const SpratActivations& tokens = job.activations;
    float quad[4];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      const bool real = token < tokens.m && first + at < tokens.k;
      quad[at] =
          real ? load_float(tokens.x, tokens.x_element, token * tokens.x_stride + first + at) : 0;
    }
    return {job, quad};
  }

  KeptPair low_, high_;
};

// Sparse activations take a weight's place in the multiply, since only that can be sparse.
SPRAT_INLINE SpratWeight activations_as_weight(const SpratActivations& job) {
  const int16_t element = job.code_element;
  const SpratScale none{SPRAT_NONE, 1, 0}, by_row{SPRAT_FP32, 1, 0};
  return {1, job.m, job.k, {element, 0, 1, none, by_row}, {element, 0, 0, none, by_row}};
}

}  // namespace sprat
