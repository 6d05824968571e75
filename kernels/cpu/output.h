// From a strip's accumulators to y.
#pragma once

#include "cpu/layout.h"
#include "numeric/epilogue.h"

namespace sprat::cpu {

// The traits only give each instruction set a copy of its own.
template <class Isa>
class StripWriter {
 public:
  StripWriter(const SpratProblem& problem, const Layout& layout, int64_t strip)
      : problem_(problem),
        first_channel_(strip * kStripChannels),
        channels_(at_most(problem.weight.n - first_channel_, kStripChannels)) {
    const auto* packed = static_cast<const uint8_t*>(problem.packed);
    const auto* scales = reinterpret_cast<const float*>(packed + layout.channel_scales_offset());
    const SpratEpilogue by_channel =
        problem.epilogue.transposed ? SpratEpilogue{} : problem.epilogue;
    for (int channel = 0; channel < channels_; ++channel) {
      finish_[channel] = ChannelEpilogue::load(
          by_channel, layout.channel_scale_bytes ? scales : nullptr, 1, first_channel_ + channel);
    }
  }

  void write(int64_t token, float token_scale, float (&accumulators)[kStripChannels]) const {
    const SpratEpilogue& epilogue = problem_.epilogue;
    for (int channel = 0; channel < kStripChannels; ++channel) {
      accumulators[channel] = finish_[channel](accumulators[channel], token_scale);
    }
    if (epilogue.transposed && epilogue.bias) {
      for (float& sum : accumulators) sum += static_cast<const float*>(epilogue.bias)[token];
    }
    activate_or_gate(epilogue, accumulators);
    if (epilogue.gate.is_on) {
      const int64_t first = (token * problem_.weight.n + first_channel_) / 2;
      for (int at = 0; at < channels_ / 2; ++at)
        store_float(problem_.y, problem_.element, first + at, accumulators[2 * at]);
      return;
    }
    if (epilogue.transposed)
      return store(first_channel_ * problem_.m + token, problem_.m, accumulators);
    store(token * problem_.weight.n + first_channel_, 1, accumulators);
  }

 private:
  SPRAT_INLINE void store(int64_t first, int64_t stride, const float* values) const {
    const int element = problem_.element, channels = channels_;
    void* y = problem_.y;
    for (int at = 0; at < channels; ++at) store_float(y, element, first + at * stride, values[at]);
  }

  const SpratProblem& problem_;
  const int64_t first_channel_;
  const int channels_;
  ChannelEpilogue finish_[kStripChannels] = {};
};

}  // namespace sprat::cpu
