// The kernels before and after an experts layer's two GEMMs.
#pragma once

#include "numeric/combine.h"
#include "numeric/routing.h"
#include "rocm/hip.h"

namespace sprat::rocm {

struct Cta {
  int index, count, thread, threads;

  SPRAT_DEVICE static void sync() { sync_cta(); }
  SPRAT_DEVICE static int add(int& counter, int more) { return add_atomically(counter, more); }
  SPRAT_DEVICE static void wait() {}
  SPRAT_DEVICE static void prefetch(const uint8_t*, int64_t, int) {}
};

SPRAT_KERNEL void route_slots(SpratRouteJob job, int ctas) {
  SPRAT_SHARED Router router;
  router.run(job, Cta{cta_index(), ctas, thread_index(), kThreads});
}

SPRAT_KERNEL void combine_rows(SpratCombineJob job) {
  const uint32_t index = uint32_t(cta_index()) * kThreads + thread_index();
  const uint32_t pieces = combined_pieces(job);
  if (index / pieces < uint32_t(job.slots.tokens))
    Combiner(job, index / pieces, index % pieces).run([] {});
}

}  // namespace sprat::rocm
