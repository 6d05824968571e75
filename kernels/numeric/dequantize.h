// From eight inputs' codes to their weights, with the reference's bits, for every back end.
#pragma once

#include "numeric/stored.h"
#include "numeric/value_tables.h"

namespace sprat {

constexpr int kRowInputs = 8;

// Eight inputs of one channel, as the portable form has them. No group is shorter.
struct StoredRow {
  uint64_t codes;
  uint32_t positions;  // If it is sparse.
  float group_scale = 1, zero = 0, channel_scale = 1;

  // From the record that holds this channel's group, in which it is `slot`.
  template <class Record>
  SPRAT_INLINE void read_group(const SpratQuant& quant, const uint8_t* record, int slot) {
    const int element = quant.group_scale.element;
    if (element == SPRAT_INT8) {
      group_scale = int8_t(record[slot]) * (1.0f / (1 << kGroupScaleFractionBits));
    } else if (element != SPRAT_NONE) {
      group_scale = load_scale(record, element, slot);
    }
    if (quant.zero_point) zero = record[Record::kZerosOffset + slot];
  }

  SPRAT_INLINE float value(const SpratQuant& quant, int index) const {
    const int bits = bits_of(quant.element);
    const uint32_t code = codes >> index * bits & ((1u << bits) - 1);
    if (is_half(quant.element)) return half_to_float(code, quant.element);
    if (has_value_table(quant.element)) return value_table(quant.element)[code] * group_scale;
    if (!is_integer(quant.element)) {
      const float narrow = narrow_to_float<float>(code << (32 - bits), fields_of(quant.element));
      return narrow * group_scale * channel_scale;
    }
    const float scaled = (int(code) - (quant.zero_point ? zero : midpoint(bits))) * group_scale;
    const bool is_two_level = quant.group_scale.element == SPRAT_INT8;
    return (is_two_level ? __builtin_floorf(scaled + 0.5f) : scaled) * channel_scale;
  }
};

SPRAT_INLINE int group_of(const SpratWeight& weight, int64_t input) {
  const int size = weight.quant.group_scale.group_k;
  return size ? uint32_t(input / kRowInputs) / uint32_t(size / kRowInputs) : 0;
}

// Writes eight inputs' weights. What lies beyond the slab is dropped.
SPRAT_INLINE void write_row(const SpratSlab& slab, const SpratQuant& quant, const StoredRow& row,
                            int64_t channel, int64_t input) {
  channel -= slab.first_channel, input -= slab.first_input;
  if (channel >= slab.channels) return;
  float values[kRowInputs];
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
    const int nibble = row.positions >> at / 4 * 4, is_second = (nibble >> 2 & 3) == at % 4;
    const bool is_kept = !quant.sparse || is_second || (nibble & 3) == at % 4;
    const int index = quant.sparse ? at / 4 * 2 + is_second : at;
    values[at] = is_kept ? row.value(quant, index) : 0 * row.channel_scale;
  }
  const int64_t first = channel * slab.inputs + input;
  if (slab.element != SPRAT_FP32 && slab.inputs % kRowInputs == 0 && input < slab.inputs) {
    struct alignas(16) Halves {
      uint16_t values[kRowInputs];
    } halves;
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      halves.values[at] = float_to_half(values[at], slab.element);
    }
    static_cast<Halves*>(slab.values)[first / kRowInputs] = halves;
    return;
  }
  SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
    if (input + at < slab.inputs) store_float(slab.values, slab.element, first + at, values[at]);
  }
}

// One of a look-up's ids.
class LookedUp {
 public:
  SPRAT_INLINE LookedUp(const SpratWeight& weight, const SpratLookUp& job, int64_t index)
      : quant_(weight.quant),
        to_{0, 0, job.count, weight.k, job.rows, job.element, true},
        index_(index) {
    is_channel_ = uint64_t(job.ids[index]) < uint64_t(weight.n);
    channel_ = is_channel_ ? job.ids[index] : 0;
  }

  // Always safe to read.
  SPRAT_INLINE int64_t channel() const { return channel_; }

  SPRAT_INLINE void write(const StoredRow& row, int64_t first_input) const {
    if (is_channel_) return write_row(to_, quant_, row, index_, first_input);
    for (int64_t input = first_input; input < at_most(to_.inputs, first_input + kRowInputs);
         ++input) {
      store_float(to_.values, to_.element, index_ * to_.inputs + input, bits_as<float>(0x7fc00000));
    }
  }

 private:
  SpratQuant quant_;
  SpratSlab to_;
  int64_t index_, channel_;
  bool is_channel_;
};

}  // namespace sprat
