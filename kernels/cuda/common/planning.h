// What the planners have in common.
#pragma once

#include <cmath>
#include <vector>

#include "abi/table.h"

namespace sprat::cuda {

// The time of two activities that overlap, but not perfectly: the fourth root of their fourth
// powers.
inline double overlapped(double first, double second) {
  first *= first, second *= second;
  return std::sqrt(std::sqrt(first * first + second * second));
}

// The first of the plans with the least time, unless `forced` numbers one from 1.
template <class Plan, class Time>
Plan least_or_forced(const std::vector<Plan>& plans, int forced, Time time_of) {
  require(forced <= int(plans.size()), kNoSuchPlan);
  if (forced > 0) return plans[forced - 1];
  Plan best = plans.front();
  double best_time = INFINITY;
  for (const Plan& plan : plans) {
    if (const double time = time_of(plan); time < best_time) best = plan, best_time = time;
  }
  return best;
}

}  // namespace sprat::cuda
