// The constants of the estimate. tools/planner/fit.py writes this file.
#pragma once

namespace sprat::cuda::mma {

struct Costs {
  double step = 0.017;
  double step_token = 0.0084;
  double step_latency = 0.21;
  double fill = 1.5;
  double memory_bytes = 3e+06;
  double second_kernel = 2.5;
  double split = 0.11;
  double partial_byte = 2.3e-07;
};

}  // namespace sprat::cuda::mma
