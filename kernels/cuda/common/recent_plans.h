// Choosing a plan takes microseconds, and a model asks the same few questions over and over.
#pragma once

#include <array>
#include <deque>

#include "cuda/common/device.h"
#include "cuda/common/gemm.h"

namespace sprat::cuda {

// What `choose()` returns, which this thread then remembers for a while.
template <class Choose>
auto recent_plan(const Gemm& gemm, const Partition& partition, Choose choose) {
  constexpr size_t kRemembered = 16;
  const std::pair key{
      std::array{gemm.m, gemm.n, gemm.k, gemm.element, gemm.input_element, gemm.group_shift,
                 gemm.layout.record_bytes, int(gemm.sparse), gemm.experts, gemm.routing.tile_rows,
                 gemm.routing.tokens, gemm.routing.choices},
      partition.key()};
  thread_local std::deque<std::pair<std::decay_t<decltype(key)>, decltype(choose())>> recent;
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  if (recent.size() == kRemembered) recent.pop_back();
  return recent.emplace_front(key, choose()).second;
}

}  // namespace sprat::cuda
