// Takes the place of kernels/rocm/hip.h, so that the kernels' own source runs on the host.
#pragma once

#include <type_traits>

#include "abi/table.h"
#include "matrix_instructions.h"
#include "numeric/basics.h"
#include "waves.h"

#define SPRAT_KERNEL
#define SPRAT_DEVICE inline
#define SPRAT_SHARED static thread_local

namespace sprat::rocm {

using emulator::cta_index, emulator::kThreads, emulator::sync_cta, emulator::thread_index;

constexpr int kDeviceType = SPRAT_CPU;

inline void raise_atomically(uint32_t& shared, uint32_t value) { shared = at_least(shared, value); }
inline int add_atomically(int& shared, int more) { return (shared += more) - more; }

// Few enough that small problems both split K and do not.
inline int compute_units(int) { return 6; }

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t ctas, const SpratContext& context,
            std::type_identity_t<Parameters>... arguments) {
  emulator::run_grid([&] { kernel(arguments...); }, ctas, context);
}

}  // namespace sprat::rocm
