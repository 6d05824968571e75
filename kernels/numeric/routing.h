// Sorting an experts layer's slots into rows, for every back end.
//
// A `Cta` has `index` of `count`, and `thread` of `threads`. It can `sync()`, and `increment()` a
// shared counter atomically. On the CPU it has one thread.
#pragma once

#include "numeric/stored.h"

namespace sprat {

// Every CTA counts all the slots for itself, so none waits for another, and one launch is enough.
// An expert's rows may come in any order, since no result depends on a row's place.
class Router {
  static constexpr int kGroupExperts = 16, kGroups = SPRAT_MOST_EXPERTS / kGroupExperts;

 public:
  template <class Cta>
  SPRAT_INLINE void run(const SpratRouteJob& job, const Cta& cta) {
    const int64_t slots = int64_t{job.slots.tokens} * job.slots.top_k;
    const int first = slots * cta.index / cta.count, end = slots * (cta.index + 1) / cta.count;
    count_rows(job, cta, slots, first);
    place_experts(job, cta);
    for (int slot = first + cta.thread; slot < end; slot += cta.threads) {
      const int expert = expert_of(job, slot);
      job.slots.rows[slot] = expert < 0 ? -1 : cta.increment(next_row_[expert]);
    }
    cta.sync();
    const int crews = at_least(at_most(end - first, cta.threads / 64), 1);
    const int lanes = cta.threads / crews, crew = cta.thread / lanes;
    for (int slot = first + crew; slot < end && crew < crews; slot += crews) {
      gather(job, slot, cta.thread % lanes, lanes);
    }
  }

 private:
  struct alignas(16) Piece {
    uint32_t words[4];
  };

  SPRAT_INLINE static int expert_of(const SpratRouteJob& job, int slot) {
    const int64_t id = job.id_bytes == 8 ? static_cast<const int64_t*>(job.ids)[slot]
                                         : static_cast<const int32_t*>(job.ids)[slot];
    return id >= 0 && id < job.experts ? id : -1;
  }

  template <class Cta>
  SPRAT_INLINE void count_rows(const SpratRouteJob& job, const Cta& cta, int slots, int first) {
    for (int e = cta.thread; e < round_up(job.experts, kGroupExperts); e += cta.threads) {
      rows_[e] = next_row_[e] = 0;
    }
    cta.sync();
    constexpr int kAtOnce = 4;  // So that their loads overlap.
    for (int slot = cta.thread; slot < slots; slot += kAtOnce * cta.threads) {
      int experts[kAtOnce];
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        const int its_slot = slot + at * cta.threads;
        experts[at] = its_slot < slots ? expert_of(job, its_slot) : -1;
      }
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        if (experts[at] < 0) continue;
        cta.increment(rows_[experts[at]]);
        if (slot + at * cta.threads < first) cta.increment(next_row_[experts[at]]);
      }
    }
    cta.sync();
  }

  // Prefix sums, in two levels. The last CTA alone lists the tiles.
  template <class Cta>
  SPRAT_INLINE void place_experts(const SpratRouteJob& job, const Cta& cta) {
    const int tile_rows = job.routing.tile_rows;
    for (int e = cta.thread; e < round_up(job.experts, kGroupExperts); e += cta.threads) {
      tiles_[e] = unsigned(rows_[e] + tile_rows - 1) / tile_rows;
    }
    cta.sync();
    for (int group = cta.thread; group * kGroupExperts < job.experts; group += cta.threads) {
      group_rows_[group] = sum(rows_ + group * kGroupExperts, kGroupExperts);
      group_tiles_[group] = sum(tiles_ + group * kGroupExperts, kGroupExperts);
    }
    cta.sync();
    for (int expert = cta.thread; expert < job.experts; expert += cta.threads) {
      const int group = expert / kGroupExperts, within = expert % kGroupExperts;
      const int begin = sum(group_rows_, group) + sum(rows_ + expert - within, within);
      next_row_[expert] += begin;
      if (cta.index + 1 < cta.count) continue;
      int tile = sum(group_tiles_, group) + sum(tiles_ + expert - within, within);
      for (int row = begin, end = begin + rows_[expert]; row < end; row += tile_rows) {
        job.routing.tiles[tile++] = {expert, row, at_most(end, row + tile_rows)};
      }
      if (expert + 1 == job.experts) *job.routing.tile_count = tile;
    }
    cta.sync();
  }

  SPRAT_INLINE static int sum(const int* terms, int count) {
    int total = 0;
    for (int at = 0; at < count; ++at) total += terms[at];
    return total;
  }

  SPRAT_INLINE static void gather(const SpratRouteJob& job, int slot, int lane, int lanes) {
    const int64_t row = job.slots.rows[slot], token = slot / job.slots.top_k;
    if (row < 0) return;
    if (job.scales && lane == 0) job.gathered_scales[row] = job.scales[token];
    const int64_t bytes = job.k * job.x_bytes;
    const auto* from = static_cast<const uint8_t*>(job.x) + token * job.x_stride * job.x_bytes;
    auto* to = static_cast<uint8_t*>(job.gathered) + row * bytes;
    const int32_t* order = job.orders ? job.orders + expert_of(job, slot) * job.k : nullptr;
    if (!order && (reinterpret_cast<uintptr_t>(from) | bytes) % sizeof(Piece) == 0) {
      return copy<Piece>(to, from, bytes / sizeof(Piece), nullptr, lane, lanes);
    }
    if (job.x_bytes == 1) copy<uint8_t>(to, from, job.k, order, lane, lanes);
    if (job.x_bytes == 2) copy<uint16_t>(to, from, job.k, order, lane, lanes);
    if (job.x_bytes == 4) copy<uint32_t>(to, from, job.k, order, lane, lanes);
  }

  template <class Unit>
  SPRAT_INLINE static void copy(void* to, const void* from, int count, const int32_t* order,
                                int lane, int lanes) {
    constexpr int kAtOnce = 4;
    for (int first = lane; first < count; first += kAtOnce * lanes) {
      Unit units[kAtOnce];
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        const int index = at_most(first + at * lanes, count - 1);
        units[at] = static_cast<const Unit*>(from)[order ? order[index] : index];
      }
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        if (first + at * lanes < count) static_cast<Unit*>(to)[first + at * lanes] = units[at];
      }
    }
  }

  int rows_[SPRAT_MOST_EXPERTS], tiles_[SPRAT_MOST_EXPERTS];
  int next_row_[SPRAT_MOST_EXPERTS];  // For this CTA's slots.
  int group_rows_[kGroups], group_tiles_[kGroups];
};

}  // namespace sprat
