// From accumulators to y. A thread has four neighbouring channels, so that a wave writes whole
// cache lines.
#pragma once

#include "numeric/epilogue.h"
#include "rocm/architecture.h"
#include "rocm/gemm.h"

namespace sprat::rocm {

class QuadWriter {
 public:
  SPRAT_DEVICE QuadWriter(const Gemm& gemm, int channel, float accumulator_factor)
      : problem_(gemm.problem), channel_(channel) {
    const auto* scales =
        reinterpret_cast<const float*>(gemm.packed() + gemm.layout.channel_scales_offset());
    SpratEpilogue by_channel = problem_.epilogue;
    if (by_channel.transposed) by_channel.bias = nullptr;
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      finish_[at] =
          ChannelEpilogue::load(by_channel, gemm.layout.channel_scale_bytes ? scales : nullptr,
                                accumulator_factor, at_most(channel + at, problem_.weight.n - 1));
    }
  }

  SPRAT_DEVICE void write(int64_t token, auto accumulators) const {
    const SpratEpilogue& epilogue = problem_.epilogue;
    const float token_scale = epilogue.token_scales ? epilogue.token_scales[token] : 1;
    float values[4];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      values[at] = finish_[at](accumulators[at], token_scale);
      if (epilogue.transposed && epilogue.bias)
        values[at] += static_cast<const float*>(epilogue.bias)[token];
    }
    activate_or_gate(epilogue, values);
    uint16_t rounded[4];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) rounded[at] =
        float_to_half(values[at], problem_.element);

    auto* y = static_cast<uint16_t*>(problem_.y);
    const int64_t n = problem_.weight.n;
    if (epilogue.gate.is_on) {
      if (channel_ < n) y[(token * n + channel_) / 2] = rounded[0];
      if (channel_ + 2 < n) y[(token * n + channel_) / 2 + 1] = rounded[2];
      return;
    }
    if (!epilogue.transposed && channel_ + 4 <= n) {
      __builtin_memcpy(y + token * n + channel_, rounded, sizeof rounded);
      return;
    }
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 4; ++at) {
      const int64_t channel = channel_ + at;
      if (channel < n)
        y[epilogue.transposed ? channel * problem_.m + token : token * n + channel] = rounded[at];
    }
  }

 private:
  const SpratProblem& problem_;
  const int channel_;
  ChannelEpilogue finish_[4];
};

}  // namespace sprat::rocm
