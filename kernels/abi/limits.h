// What every GPU back end refuses.
#pragma once

#include "abi/table.h"

namespace sprat {

// Kernels count tokens, channels and inputs in 32 bits, and round them up to tiles.
constexpr int64_t kLargestDimension = int64_t{1} << 30;

inline void check_gpu_limits(const SpratWeight& weight, int element) {
  require(element != SPRAT_FP32, "it takes float16 and bfloat16 inputs, not float32");
  require(weight.n <= kLargestDimension && weight.k <= kLargestDimension,
          "it takes at most 2^30 inputs and outputs");
}

inline void check_gpu_activations(const SpratActivations& job) {
  require(job.x_element != SPRAT_FP32, "it takes float16 and bfloat16 inputs, not float32");
  require(job.k <= kLargestDimension, "it takes at most 2^30 inputs");
}

inline void check_gpu_tokens(int64_t tokens) {
  require(tokens <= kLargestDimension, "a call takes at most 2^30 tokens");
}

}  // namespace sprat
