// Sorting an experts layer's slots into rows, for every back end.
//
// A `Cta` has `index` of `count`, and `thread` of `threads`. It can `sync()`, `add()` to a shared
// counter atomically, and `wait()` for the kernel before it. On the CPU it has one thread.
#pragma once

#include "numeric/stored.h"

namespace sprat {

// Every CTA counts all the slots for itself, so none waits for another, and one launch is enough.
// An expert's rows may come in any order, since no result depends on a row's place.
class Router {
  static constexpr int kGroupExperts = 16, kGroups = SPRAT_MOST_EXPERTS / kGroupExperts;
  static constexpr int kSizeClasses = 16;

 public:
  template <class Cta>
  SPRAT_INLINE void run(const SpratRouteJob& job, const Cta& cta) {
    const int slots = job.slots.tokens * job.slots.top_k;
    const int each = ceil_div(slots, cta.count), first = cta.index * each;
    const int end = at_most(first + each, slots);
    const int crews = at_least(at_most(end - first, cta.threads / 64), 1);
    const int lanes = cta.threads / crews, crew = cta.thread / lanes, lane = cta.thread % lanes;
    for (int e = cta.thread; e < round_up(job.experts, kGroupExperts); e += cta.threads) {
      rows_[e] = next_row_[e] = 0;
    }
    for (int size = cta.thread; size < kSizeClasses; size += cta.threads) class_tiles_[size] = 0;
    cta.sync();
    cta.wait();
    if (job.gathered && first + crew < end)
      cta.prefetch(token_of(job, first + crew), job.k * job.x_bytes, lane);
    count_rows(job, cta, slots, first);
    place_experts(job, cta);
    for (int slot = first + cta.thread; slot < end; slot += cta.threads) {
      const int expert = expert_of(job, slot);
      const int row = job.slots.rows[slot] = expert < 0 ? -1 : cta.add(next_row_[expert], 1);
      if (slot - first < kMostKeptRows) kept_rows_[slot - first] = row;
      if (job.row_tokens && row >= 0) job.row_tokens[row] = slot / job.slots.top_k;
    }
    if (!job.gathered) return;
    cta.sync();
    for (int slot = first + crew; slot < end && crew < crews; slot += crews) {
      const int row =
          slot - first < kMostKeptRows ? kept_rows_[slot - first] : job.slots.rows[slot];
      if (row >= 0) gather(job, slot, row, lane, lanes);
    }
  }

 private:
  static constexpr int kMostKeptRows = 256;  // Reading one back from memory takes a while.

#ifdef __HIP__
  using Piece = unsigned __int128;  // clang would keep an array of structs in memory.
#else
  struct alignas(16) Piece {
    uint32_t words[4];
  };
#endif

  SPRAT_INLINE static int expert_of(const SpratRouteJob& job, int slot) {
    const int64_t id = job.id_bytes == 8 ? static_cast<const int64_t*>(job.ids)[slot]
                                         : static_cast<const int32_t*>(job.ids)[slot];
    return id >= 0 && id < job.experts ? id : -1;
  }

  SPRAT_INLINE static const uint8_t* token_of(const SpratRouteJob& job, int slot) {
    return static_cast<const uint8_t*>(job.x) + slot / job.slots.top_k * job.x_stride * job.x_bytes;
  }

  template <class Cta>
  SPRAT_INLINE void count_rows(const SpratRouteJob& job, const Cta& cta, int slots, int first) {
    constexpr int kAtOnce = 8;  // So that their loads overlap.
    for (int slot = cta.thread; slot < slots; slot += kAtOnce * cta.threads) {
      int experts[kAtOnce];
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        experts[at] = expert_of(job, at_most(slot + at * cta.threads, slots - 1));
      }
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kAtOnce; ++at) {
        const int its_slot = slot + at * cta.threads;
        if (its_slot >= slots) break;
        if (experts[at] >= 0) cta.add(rows_[experts[at]], 1);
        if (experts[at] >= 0 && its_slot < first) cta.add(next_row_[experts[at]], 1);
      }
    }
    cta.sync();
  }

  // An expert's rows are dealt evenly to its tiles. On a GPU the largest tiles are listed first,
  // so that CTAs which take them in turn get equal work. On the CPU they stay in the rows' order.
  struct ExpertTiles {
    int count, rows, size_class;

    SPRAT_INLINE ExpertTiles(unsigned all_rows, unsigned most, bool by_size)
        : count(ceil_div(all_rows, most)),
          rows(count > 1 ? ceil_div(all_rows, unsigned(count)) : all_rows),
          size_class(by_size ? (most - rows) / 16 % kSizeClasses : 0) {}
  };

  // The rows' prefix sum is in two levels. The last CTA alone lists the tiles.
  template <class Cta>
  SPRAT_INLINE void place_experts(const SpratRouteJob& job, const Cta& cta) {
    const bool lists = cta.index + 1 == cta.count;
    const auto tiles_of = [&](int expert) {
      return ExpertTiles(rows_[expert], job.routing.tile_rows, cta.threads > 1);
    };
    // From the far end, whose threads seldom have an expert.
    for (int group = cta.threads - 1 - cta.thread; group * kGroupExperts < job.experts;
         group += cta.threads) {
      group_rows_[group] = sum(rows_ + group * kGroupExperts, kGroupExperts);
    }
    for (int expert = cta.thread; lists && expert < job.experts; expert += cta.threads) {
      if (rows_[expert] == 0) continue;
      const ExpertTiles tiles = tiles_of(expert);
      first_tile_[expert] = cta.add(class_tiles_[tiles.size_class], tiles.count);
    }
    cta.sync();
    if (lists && cta.thread + 1 == cta.threads)
      *job.routing.tile_count = sum(class_tiles_, kSizeClasses);
    for (int expert = cta.thread; expert < job.experts; expert += cta.threads) {
      if (rows_[expert] == 0) continue;
      const int group = expert / kGroupExperts, within = expert % kGroupExperts;
      int begin = sum(rows_ + expert - within, within);
      for (int first = 0; first < group; first += 16)
        begin += sum(group_rows_ + first, group - first);
      next_row_[expert] += begin;
      if (!lists) continue;
      const ExpertTiles tiles = tiles_of(expert);
      const int end = begin + rows_[expert];
      int tile = first_tile_[expert] + sum(class_tiles_, tiles.size_class);
      for (int row = begin; row < end; row += tiles.rows) {
        job.routing.tiles[tile++] = {expert, row, at_most(end, row + tiles.rows)};
      }
    }
    cta.sync();
  }

  // Of the first `count` of 16 terms, which are all loaded at once.
  SPRAT_INLINE static int sum(const int* terms, int count) {
    int total = 0;
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < 16; ++at) total += at < count ? terms[at] : 0;
    return total;
  }

  SPRAT_INLINE static void gather(const SpratRouteJob& job, int slot, int64_t row, int lane,
                                  int lanes) {
    if (job.scales && lane == 0) job.gathered_scales[row] = job.scales[slot / job.slots.top_k];
    const int64_t bytes = job.k * job.x_bytes;
    const uint8_t* from = token_of(job, slot);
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

  alignas(16) int rows_[SPRAT_MOST_EXPERTS], group_rows_[kGroups], class_tiles_[kSizeClasses];
  int first_tile_[SPRAT_MOST_EXPERTS];                           // Within its size class.
  int next_row_[SPRAT_MOST_EXPERTS], kept_rows_[kMostKeptRows];  // For this CTA's slots.
};

}  // namespace sprat
