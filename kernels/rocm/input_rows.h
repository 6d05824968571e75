// Reads x for the quantizers, a row of a few inputs at a time.
#pragma once

#include "numeric/dequantize.h"
#include "numeric/row_tiles.h"
#include "rocm/hip.h"

namespace sprat::rocm {

struct InputToken {
  const uint16_t* x;
  int64_t k;
  int element;
  SpratRotation rotation;

  SPRAT_DEVICE static InputToken of(const SpratActivations& job, int64_t token) {
    return {static_cast<const uint16_t*>(job.x) + token * job.x_stride, job.k, job.x_element,
            job.rotation};
  }
  SPRAT_DEVICE static InputToken of(const SpratProblem& problem, int64_t row) {
    return {static_cast<const uint16_t*>(problem.x) + token_of_row(problem, row) * problem.x_stride,
            problem.weight.k, problem.element, problem.rotation};
  }

  // Past the end of the token it is zeros.
  SPRAT_DEVICE void load_row(float* values, int64_t first) const {
    if (!rotation.signs || first >= (k & -rotation.width)) return load_as_it_lies(values, first);
    const int within = first & (rotation.width - 1);
    sum_rows<4>(values, first - within, 0, within / kRowInputs);
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      values[at] = half_to_float(float_to_half(values[at], element), element);
    }
  }

 private:
  // In one load where it can be.
  SPRAT_DEVICE void load_as_it_lies(float* values, int64_t first) const {
    uint16_t bits[kRowInputs];
    if (first + kRowInputs <= k) {
      __builtin_memcpy(bits, x + first, sizeof bits);
    } else {
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) bits[at] =
          first + at < k ? x[first + at] : 0;
    }
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      values[at] = half_to_float(bits[at], element);
    }
  }

  // What 2 * `Reach` rows of a block, from `row`, give to row `wanted` of its rotation. The order
  // is that of formats/rotation.py.
  template <int Reach>
  SPRAT_DEVICE void sum_rows(float* sums, int64_t block, int row, int wanted) const {
    if constexpr (Reach == 0) {
      load_as_it_lies(sums, block + row * kRowInputs);
      rotate_row(sums, rotation.signs + row * kRowInputs);
    } else {
      const int halves = Reach * kRowInputs < rotation.width ? 2 : 1;
      for (int half = 0; half < halves; ++half) {
        float terms[kRowInputs];
        sum_rows<Reach / 2>(terms, block, row + half * Reach, wanted);
        SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
          sums[at] = half == 0 ? terms[at] : sums[at] + (wanted & Reach ? -terms[at] : terms[at]);
        }
      }
    }
  }

  SPRAT_DEVICE void rotate_row(float* values, const int8_t* signs) const {
    const float size = rotation.width == 64 ? 0.125f : 0.25f;
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) values[at] *= signs[at] * size;
    SPRAT_UNROLL_ON_GPU for (int reach = 1; reach < kRowInputs; reach *= 2) {
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
        if (at & reach) continue;
        const float even = values[at], odd = values[at + reach];
        values[at] = even + odd, values[at + reach] = even - odd;
      }
    }
  }
};

}  // namespace sprat::rocm
