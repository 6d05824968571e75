// What comes before and after an experts layer's two GEMMs.
#pragma once

#include <utility>

#include "cpu/parallel.h"
#include "numeric/combine.h"
#include "numeric/routing.h"

namespace sprat::cpu {

struct LoneThread {
  int index, count, thread = 0, threads = 1;

  static void sync() {}
  static int add(int& counter, int more) { return std::exchange(counter, counter + more); }
  static void wait() {}
  static void prefetch(const uint8_t*, int64_t, int) {}
};

inline void route(const SpratRouteJob& job, const SpratContext& context) {
  const int64_t slots = int64_t{job.slots.tokens} * job.slots.top_k;
  const int parts = at_most(ceil_div(slots, 256), 64);
  parallel_each(context, parts, slots * job.k / parts,
                [&](int part) { Router().run(job, LoneThread{part, parts}); });
}

inline void combine(const SpratCombineJob& job, const SpratContext& context) {
  parallel_each(context, job.slots.tokens, job.n * job.slots.top_k, [&](int64_t token) {
    for (int64_t piece = 0; piece < combined_pieces(job); ++piece)
      Combiner(job, token, piece).run([] {});
  });
}

}  // namespace sprat::cpu
