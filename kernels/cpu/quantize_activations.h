// The activation quantizer.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/rotation.h"
#include "numeric/token_scale.h"

namespace sprat::cpu {

// The input's type is a parameter so that the loops are vectorised.
template <int Element>
void quantize_token(const SpratActivations& job, int64_t token) {
  const int64_t k = job.k, first = token * job.x_stride;
  const void* x = job.x;
  int32_t largest = 0;
  for (int64_t i = 0; i < k; ++i) {
    largest = at_least(largest, bits_as<int32_t>(load_float(x, Element, first + i)) & 0x7fffffff);
  }
  const TokenScale scale(largest, job.code_element, job.fixed_scale);
  job.scales[token] = scale.scale;

  uint8_t* __restrict codes = static_cast<uint8_t*>(job.codes) + token * k;
  const int element = job.code_element;
  const auto scaled = [&](int64_t i) {
    return scale.scaled(load_float(x, Element, first + i), element);
  };
  if (!scale.is_finite()) {
    __builtin_memset(codes, 0, k);
  } else if (is_integer(element)) {
    for (int64_t i = 0; i < k; ++i) codes[i] = float_to_int8(scaled(i));
  } else {
    const FloatFields fields = fields_of(element);
    for (int64_t i = 0; i < k; ++i) codes[i] = float_to_narrow(scaled(i), fields);
  }
}

inline void quantize_rotated_token(const SpratActivations& job, int64_t token) {
  std::vector<float> values(job.k);
  for (int64_t i = 0; i < job.k; ++i)
    values[i] = load_float(job.x, job.x_element, token * job.x_stride + i);
  rotate(values.data(), job.k, job.rotation, job.x_element);
  SpratActivations of_values = job;
  of_values.x = values.data(), of_values.x_stride = 0;
  quantize_token<SPRAT_FP32>(of_values, token);
}

inline void quantize_activations(const SpratActivations& job, const SpratContext& context) {
  const auto round = job.rotation.signs            ? quantize_rotated_token
                     : job.x_element == SPRAT_FP32 ? quantize_token<SPRAT_FP32>
                     : job.x_element == SPRAT_BF16 ? quantize_token<SPRAT_BF16>
                                                   : quantize_token<SPRAT_FP16>;
  parallel_each(context, job.m, job.k, [&](int64_t token) { round(job, token); });
}

}  // namespace sprat::cpu
