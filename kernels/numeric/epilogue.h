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
                                           float accumulator_factor, int64_t channel,
                                           int64_t first_bias = 0) {
    return {scales ? scales[channel] * accumulator_factor : accumulator_factor,
            epilogue.bias ? load_float(epilogue.bias, epilogue.bias_element, first_bias + channel)
                          : 0.0f};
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

// value * sigmoid(of)
SPRAT_INLINE float times_sigmoid(float value, float of) {
  const float divisor = 1 + two_to_the(of * -1.44269504f);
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
    SPRAT_UNROLL_ON_GPU for (float& value : values) value = times_sigmoid(value, value);
  } else {
    const bool squared = activation == SPRAT_RELU2;
    SPRAT_UNROLL_ON_GPU for (float& value : values) value =
        relu(value) * (squared ? relu(value) : 1);
  }
}

// The gate of most models: SiLU, with no limit or offset.
SPRAT_INLINE bool is_swiglu(const SpratEpilogue& epilogue) {
  const SpratGate& gate = epilogue.gate;
  return gate.is_on && epilogue.activation == SPRAT_SILU && gate.limit == __builtin_inff() &&
         gate.up_offset == 0 && gate.slope == 1 && gate.cubic == 0;
}

SPRAT_INLINE float swiglu(float gate, float up) { return times_sigmoid(gate, gate) * up; }

// Of gates and ups in turn. Each result takes its gate's place.
template <int Count>
SPRAT_INLINE void apply_gates(int activation, const SpratGate& gate, float (&values)[Count]) {
  const float limit = gate.limit;
  float gates[Count / 2];
  // Comparisons, since a minimum would drop NaN.
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; at += 2) {
    gates[at / 2] = values[at] > limit ? limit : values[at];
  }
  if (activation == SPRAT_SILU) {
    SPRAT_UNROLL_ON_GPU for (float& g : gates) {
      g = times_sigmoid(g, g * (gate.slope + gate.cubic * g * g));
    }
  } else {
    activate(activation, gates);
  }
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < Count; at += 2) {
    const float up = values[at + 1];
    const float clamped = __builtin_fabsf(up) > limit ? __builtin_copysignf(limit, up) : up;
    values[at] = gates[at / 2] * (clamped + gate.up_offset);
  }
}

template <int Count>
SPRAT_INLINE void activate_or_gate(const SpratEpilogue& epilogue, float (&values)[Count]) {
  if (epilogue.gate.is_on) return apply_gates(epilogue.activation, epilogue.gate, values);
  activate(epilogue.activation, values);
}

}  // namespace sprat
