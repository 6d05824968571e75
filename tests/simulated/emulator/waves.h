// A GPU's threads, as fibers.
#pragma once

#include <functional>

#include "abi/sprat.h"

namespace emulator {

constexpr int kThreads = 256, kLanes = 64;

// Throws if a wave's lanes do not all reach an instruction that needs them all.
void run_grid(const std::function<void()>& kernel, int64_t ctas, const SpratContext& context);

int thread_index();
int cta_index();
void sync_cta();

// Returns once every lane of the wave has called it.
void sync_wave();
// 0 or 1, and changed by each of those.
int turn_of_wave();

}  // namespace emulator
