// Quantizes a GEMM's input by token.
#pragma once

#include <utility>

#include "binding/checks.h"
#include "numeric/stored.h"

namespace sprat {

// From `rows` of floats. It takes the problem's rotation over.
inline void quantize_for(SpratProblem& problem, int64_t rows, const void* x, int64_t stride,
                         void* codes, float* scales, const SpratBackend& backend,
                         const SpratContext* context) {
  const SpratActivations job{rows,
                             problem.weight.k,
                             x,
                             stride,
                             problem.element,
                             token_element(problem.weight),
                             codes,
                             scales,
                             problem.fixed_scale,
                             std::exchange(problem.rotation, {})};
  check_backend(backend.quantize_activations(&job, context));
}

}  // namespace sprat
