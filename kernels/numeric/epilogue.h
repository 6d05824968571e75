// What happens to an fp32 sum before it is rounded and stored, on every back end.
#pragma once

#include "abi/sprat.h"
#include "numeric/floats.h"

namespace sprat {

// Loaded once for a channel, and applied to each of its tokens.
struct ChannelEpilogue {
  float bias;

  SPRAT_INLINE static ChannelEpilogue load(const SpratEpilogue& epilogue, int64_t channel) {
    return {epilogue.bias ? load_float(epilogue.bias, epilogue.bias_element, channel) : 0.0f};
  }

  SPRAT_INLINE float operator()(float sum) const { return sum + bias; }
};

}  // namespace sprat
