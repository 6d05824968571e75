// Gives a back end that packs one [n, k] weight the leading axis of experts.
#pragma once

#include "abi/table.h"
#include "numeric/row_tiles.h"

namespace sprat {

template <class Backend>
struct ForEachExpert : Backend {
  static int64_t expert_stride(const SpratWeight& weight) {
    return sprat::expert_stride(Backend::packed_bytes(weight));
  }

  static int64_t packed_bytes(const SpratWeight& weight) {
    return (weight.experts - 1) * expert_stride(weight) + Backend::packed_bytes(weight);
  }

  static void pack(const SpratWeight& weight, const SpratStored& from, void* to,
                   const SpratContext& context) {
    for (int64_t expert = 0; expert < weight.experts; ++expert) {
      Backend::pack(weight, stored_of(expert, weight, from), at(to, expert, expert_stride(weight)),
                    context);
    }
  }

  static void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
                     const SpratContext& context) {
    for (int64_t expert = 0; expert < weight.experts; ++expert) {
      Backend::unpack(weight, at(from, expert, expert_stride(weight)),
                      stored_of(expert, weight, to), context);
    }
  }

  static void dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                         const SpratContext& context) {
    const int64_t bytes = slab.channels * slab.inputs * bits_of(slab.element) / 8;
    for (int64_t expert = 0; expert < weight.experts; ++expert) {
      SpratSlab its = slab;
      its.values = at(slab.values, expert, bytes);
      Backend::dequantize(weight, at(from, expert, expert_stride(weight)), its, context);
    }
  }

 private:
  static uint8_t* at(const void* array, int64_t expert, int64_t stride) {
    return static_cast<uint8_t*>(const_cast<void*>(array)) + expert * stride;
  }

  static SpratStored stored_of(int64_t expert, const SpratWeight& weight, const SpratStored& all) {
    const StoredBytes bytes(weight);
    return {at(all.codes, expert, bytes.codes), at(all.scales, expert, bytes.scales),
            at(all.zeros, expert, bytes.zeros),
            at(all.channel_scales, expert, bytes.channel_scales),
            at(all.positions, expert, bytes.positions)};
  }
};

}  // namespace sprat
