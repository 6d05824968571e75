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
  using Key = std::pair<std::array<int, 15>, decltype(partition.key())>;
  const Key key{{gemm.m, gemm.n, gemm.k, gemm.element, gemm.input_element, gemm.group_shift,
                 gemm.layout.record_bytes, gemm.sparse, gemm.quantizes_input, gemm.has_token_scales,
                 gemm.experts, gemm.routing.tile_rows, gemm.routing.tokens, gemm.routing.choices,
                 gemm.is_batch_invariant},
                partition.key()};
  thread_local std::deque<std::pair<Key, decltype(choose())>> recent;
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  if (recent.size() == kRemembered) recent.pop_back();
  return recent.emplace_front(key, choose()).second;
}

}  // namespace sprat::cuda
