// Choosing a plan takes microseconds, and a model asks the same few questions over and over.
#pragma once

#include <array>
#include <deque>

#include "cuda/common/gemm.h"

namespace sprat::cuda {

// What `choose()` returns, which this thread then remembers for a while.
template <class Choose>
auto recent_plan(const Gemm& gemm, int device, Choose choose) {
  using Key = std::array<int, 10>;
  constexpr size_t kRemembered = 16;
  thread_local std::deque<std::pair<Key, decltype(choose())>> recent;
  const Key key{device,           gemm.m,          gemm.n,
                gemm.k,           gemm.element,    gemm.input_element,
                gemm.group_shift, gemm.zero_point, gemm.sparse,
                int(gemm.scaling)};
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  if (recent.size() == kRemembered) recent.pop_back();
  return recent.emplace_front(key, choose()).second;
}

}  // namespace sprat::cuda
