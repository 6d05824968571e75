// A loop over the caller's thread pool.
#pragma once

#include "abi/sprat.h"
#include "numeric/basics.h"

namespace sprat::cpu {

// Calls body(i) for each i below count. `cost` is the rough number of operations in one call: work
// too small to repay waking a thread stays on this one.
template <class Body>
void parallel_each(const SpratContext& context, int64_t count, int64_t cost, Body body) {
  constexpr int64_t kWorthAThread = 1 << 15;
  context.parallel_for(
      count, ceil_div(kWorthAThread, cost),
      [](int64_t begin, int64_t end, void* closure) {
        for (int64_t index = begin; index < end; ++index) (*static_cast<Body*>(closure))(index);
      },
      &body);
}

}  // namespace sprat::cpu
