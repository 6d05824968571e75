// The loop of gemm.h under each instruction set's compiler flags.
#pragma once

#include <string>
#include <vector>

#include "abi/sprat.h"

namespace sprat::cpu {

using Gemm = void(const SpratProblem& problem, void* workspace, const SpratContext& context);
using GemmFor = Gemm*(int format);  // By its number in kFormats.

struct Path {
  std::string name;
  bool available;
  GemmFor* floats;
  GemmFor* bf16;  // For inputs and weights that it holds exactly.
  GemmFor* integers;
};

// Those of this kind of processor, fastest first.
std::vector<Path> paths();

#ifdef __x86_64__
extern GemmFor *const kAvx2Floats, *const kAvx512Floats, *const kAvx512Bf16, *const kAmxBf16;
extern GemmFor *const kAvx2Integers, *const kAvxVnniIntegers, *const kAvx512VnniIntegers,
                                                                  *const kAmxIntegers;
#elif defined(__aarch64__)
extern GemmFor *const kNeonFloats, *const kNeonBf16;
extern GemmFor *const kNeonIntegers, *const kNeonDotIntegers, *const kNeonI8mmIntegers;
#endif
extern GemmFor *const kPortableFloats, *const kPortableIntegers;

}  // namespace sprat::cpu
