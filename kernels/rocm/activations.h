// The quantizers of activations that have a scale a token. A CTA takes a token.
#pragma once

#include "numeric/sparsity.h"
#include "rocm/input_rows.h"
#include "rocm/layout.h"

namespace sprat::rocm {

SPRAT_DEVICE uint32_t largest_in_cta(uint32_t value) {
  SPRAT_SHARED uint32_t largest;
  if (thread_index() == 0) largest = 0;
  sync_cta();
  raise_atomically(largest, value);
  sync_cta();
  return largest;
}

SPRAT_DEVICE uint32_t largest_in_token(const InputToken& x) {
  uint32_t largest = 0;
  for (int64_t first = thread_index() * kRowInputs; first < x.k; first += kThreads * kRowInputs) {
    float row[kRowInputs];
    x.load_row(row, first);
    largest = at_least(largest, largest_bits<kRowInputs>(row));
  }
  return largest_in_cta(largest);
}

static SPRAT_KERNEL void quantize_token(SpratActivations job) {
  const int64_t token = cta_index(), start = thread_index() * kRowInputs;
  float row[kRowInputs];
  const auto x = InputToken::of(job, token);
  const TokenScale scale(largest_in_token(x), job.code_element, job.fixed_scale);
  if (thread_index() == 0) job.scales[token] = scale.scale;
  uint8_t* codes = static_cast<uint8_t*>(job.codes) + token * job.k;
  for (int64_t first = start; first < job.k; first += kThreads * kRowInputs) {
    x.load_row(row, first);
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      if (first + at < job.k) codes[first + at] = scale.code(row[at], job.code_element);
    }
  }
}

// Straight into the layout of a sparse weight. Tokens that pad the last panel are zeros.
static SPRAT_KERNEL void sparsify_token(SpratSparseActivations job) {
  const Layout layout(activations_as_weight(job.activations));
  const int token = cta_index(), rows = layout.k_tiles * kTileK / kRowInputs;
  uint32_t largest = 0;
  for (int row = thread_index(); row < rows; row += kThreads) {
    largest = at_least(largest, KeptRow(job, token, row).largest());
  }
  const TokenScale scale(largest_in_cta(largest), job.activations.code_element);
  auto* packed = static_cast<uint8_t*>(job.activations.codes);
  if (thread_index() == 0) {
    reinterpret_cast<float*>(packed + layout.channel_scales_offset())[token] = scale.scale;
  }
  for (int row = thread_index(); row < rows; row += kThreads) {
    const int input = row * kRowInputs, run = input % kTileK / kRunInputs;
    const int lane = input % kRunInputs / kRowInputs * kFragmentSide + token % kFragmentSide;
    uint8_t* fragment = packed + layout.fragment_offset(token, input / kTileK);
    const KeptRow kept(job, token, row);
    *reinterpret_cast<uint32_t*>(fragment + layout.fragment.word_offset(run, lane)) =
        kept.codes(scale, job.activations.code_element);
    fragment[layout.fragment.word_offset(kTileRuns, lane) + run] = kept.positions();
  }
}

}  // namespace sprat::rocm
