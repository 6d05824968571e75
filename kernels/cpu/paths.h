// The loop of gemm.h under each instruction set's compiler flags.
#pragma once

#include "abi/sprat.h"

namespace sprat::cpu {

using Gemm = void(const SpratProblem& problem, void* workspace, const SpratContext& context);
using GemmFor = Gemm*(int format);  // By its number in kFormats.

// For any float input.
extern GemmFor *const kPortableFloats, *const kAvx2Floats, *const kAvx512Floats;
// For inputs and weights that bf16 holds exactly.
extern GemmFor *const kAvx512Bf16, *const kAmxBf16;
extern GemmFor *const kPortableIntegers,
    *const kAvx2Integers, *const kAvxVnniIntegers, *const kAvx512VnniIntegers, *const kAmxIntegers;

}  // namespace sprat::cpu
