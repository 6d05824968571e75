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

// An [n, k] array of floats.
struct FloatMatrix {
  void* data;
  int element;

  // What lies outside it is dropped.
  SPRAT_INLINE void write(const SpratWeight& weight, const StoredRow& row, int64_t channel,
                          int64_t first_input) const {
    if (channel >= weight.n) return;
    float values[kRowInputs];
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      const int nibble = row.positions >> at / 4 * 4, is_second = (nibble >> 2 & 3) == at % 4;
      const bool is_kept = !weight.quant.sparse || is_second || (nibble & 3) == at % 4;
      const int index = weight.quant.sparse ? at / 4 * 2 + is_second : at;
      values[at] = is_kept ? row.value(weight.quant, index) : 0 * row.channel_scale;
    }
    const int64_t first = channel * weight.k + first_input;
    if (element != SPRAT_FP32 && weight.k % kRowInputs == 0 && first_input < weight.k) {
      Halves halves;
      SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
        halves.values[at] = float_to_half(values[at], element);
      }
      static_cast<Halves*>(data)[first / kRowInputs] = halves;
      return;
    }
    SPRAT_UNROLL_ON_GPU for (int at = 0; at < kRowInputs; ++at) {
      if (first_input + at < weight.k) store_float(data, element, first + at, values[at]);
    }
  }

 private:
  struct alignas(16) Halves {
    uint16_t values[kRowInputs];
  };
};

// One of a look-up's ids.
class LookedUp {
 public:
  SPRAT_INLINE LookedUp(const SpratWeight& weight, const SpratLookUp& job, int64_t index)
      : result_(weight), to_{job.rows, job.element}, index_(index) {
    result_.n = job.count;
    is_channel_ = uint64_t(job.ids[index]) < uint64_t(weight.n);
    channel_ = is_channel_ ? job.ids[index] : 0;
  }

  // Always safe to read.
  SPRAT_INLINE int64_t channel() const { return channel_; }

  SPRAT_INLINE void write(const StoredRow& row, int64_t first_input) const {
    if (is_channel_) return to_.write(result_, row, index_, first_input);
    for (int64_t input = first_input; input < at_most(result_.k, first_input + kRowInputs);
         ++input) {
      store_float(to_.data, to_.element, index_ * result_.k + input, bits_as<float>(0x7fc00000));
    }
  }

 private:
  SpratWeight result_;
  FloatMatrix to_;
  int64_t index_, channel_;
  bool is_channel_;
};

}  // namespace sprat
