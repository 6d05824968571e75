// What happens to a sum before it is rounded and stored, for every format and back end.
#pragma once

#include "abi/sprat.h"
#include "numeric/floats.h"

namespace sprat {

// Loaded once for a channel, and applied to each of its tokens.
struct ChannelEpilogue {
  float scale, bias;

  // `scales` is null for a format without channel scales.
  SPRAT_INLINE static ChannelEpilogue load(const SpratEpilogue& epilogue, const float* scales,
                                           float accumulator_factor, int64_t channel) {
    return {scales ? scales[channel] * accumulator_factor : accumulator_factor,
            epilogue.bias ? load_float(epilogue.bias, epilogue.bias_element, channel) : 0.0f};
  }

  SPRAT_INLINE float operator()(float sum, float token_scale) const {
    return sum * token_scale * scale + bias;
  }
};

SPRAT_INLINE float two_to_the(float power) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return __builtin_exp2f(power);
#endif
}

SPRAT_INLINE float relu(float value) { return value < 0 ? 0 : value; }

// value * Phi(value), to within 1e-7 and fp32's rounding: a third of the instructions of erf. The
// polynomial is a fit to log2(Phi(-size)), and falls ever faster beyond the fitted range.
SPRAT_INLINE float gelu(float value) {
  constexpr float kTerms[] = {2.09297414e-5f,  -1.04361141e-4f, -3.16566817e-4f, 7.27019971e-3f,
                              -5.26174158e-2f, -0.459176183f,   -1.15110791f,    -1};
  const float size = __builtin_fminf(__builtin_fabsf(value), 16);
  float power = -1.22522545e-6f;
  SPRAT_UNROLL_ON_GPU for (const float term : kTerms) power = power * size + term;
  return relu(value) - size * two_to_the(power);
}

SPRAT_INLINE float silu(float value) {
  const float divisor = 1 + two_to_the(value * -1.44269504f);
#ifdef __CUDA_ARCH__
  return __fdividef(value, divisor);
#else
  return value / divisor;
#endif
}

// Many at once, so that the choice is made once.
template <int Count>
SPRAT_INLINE void activate(int activation, float (&values)[Count]) {
  if (activation == SPRAT_IDENTITY) return;
  if (activation == SPRAT_GELU) {
    SPRAT_UNROLL_ON_GPU for (float& value : values) value = gelu(value);
  } else if (activation == SPRAT_SILU) {
    SPRAT_UNROLL_ON_GPU for (float& value : values) value = silu(value);
  } else {
    const bool squared = activation == SPRAT_RELU2;
    SPRAT_UNROLL_ON_GPU for (float& value : values) value =
        relu(value) * (squared ? relu(value) : 1);
  }
}

}  // namespace sprat
