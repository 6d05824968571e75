// The CPU's packed form, which all instruction sets read.
//
// Channels go in strips of 64, one to a vector lane. A strip has a row of 64 words for every eight
// inputs. The group records of all strips follow the codes of all strips.
#pragma once

#include "numeric/stored.h"

namespace sprat::cpu {

constexpr int kStripChannels = 64;
constexpr int kWordCodes = 8;
using Record = GroupRecord<kStripChannels>;

struct Layout {
  int64_t strips, word_rows, groups, record_bytes;

  SPRAT_INLINE explicit Layout(const SpratWeight& weight)
      : strips(ceil_div(weight.n, kStripChannels)),
        word_rows(ceil_div(weight.k, kWordCodes)),
        groups(group_count(weight, weight.k)),
        record_bytes(Record::bytes(weight.zero_point)) {}

  SPRAT_INLINE int64_t word_index(int64_t strip, int64_t row) const {
    return (strip * word_rows + row) * kStripChannels;
  }
  SPRAT_INLINE int64_t record_offset(int64_t strip, int64_t group) const {
    return 4 * word_index(strips, 0) + (strip * groups + group) * record_bytes;
  }
  SPRAT_INLINE int64_t bytes() const { return record_offset(strips, 0); }
};

void pack(const SpratWeight& weight, const SpratStored& from, void* to,
          const SpratContext& context);
void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
            const SpratContext& context);

}  // namespace sprat::cpu
