// FP8 wgmma keeps only some 14 bits of a sum, so a long one loses its small terms. A second set of
// fp32 accumulators would not fit the largest tiles' registers. Instead the top 16 bits of each sum
// are promoted now and then, and the exact remainder stays behind, too small to do harm.
#pragma once

#include "cuda/common/ptx.cuh"

namespace sprat::cuda::sm90a {

template <int Count>
class Promotion {
 public:
  SPRAT_DEVICE void take_from(float (&accumulators)[Count]) {
#pragma unroll
    for (int at = 0; at < Count / 2; ++at) {
      float* pair = accumulators + 2 * at;
      add(pair, tops_[at], 1);
      tops_[at] = __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
      add(pair, tops_[at], -1);
    }
  }

  SPRAT_DEVICE void return_to(float (&accumulators)[Count]) const {
#pragma unroll
    for (int at = 0; at < Count / 2; ++at) add(accumulators + 2 * at, tops_[at], 1);
  }

 private:
  SPRAT_DEVICE static void add(float* pair, uint32_t tops, float sign) {
    pair[0] += sign * __uint_as_float(tops << 16);
    pair[1] += sign * __uint_as_float(tops & 0xffff0000);
  }

  uint32_t tops_[Count / 2] = {};
};

}  // namespace sprat::cuda::sm90a
