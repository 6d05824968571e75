#include "cpu/layout.h"

#include <sys/mman.h>

#include <cstring>

#include "cpu/parallel.h"
#include "numeric/sparsity.h"

namespace sprat::cpu {

namespace {

// Decoding streams every weight once a token, and with small pages waits on page-table walks. This
// is only advice, and must come before the memory is first written.
void ask_for_huge_pages(void* memory, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = round_up(address, kHugePage),
                  end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// Copies from the stored form to the packed one if packing, or else back.
template <bool Pack>
SPRAT_INLINE void copy(void* stored, void* packed, int64_t bytes) {
  std::memcpy(Pack ? packed : stored, Pack ? stored : packed, bytes);
}

// One channel's codes. Padding is packed as zeros.
template <bool Pack, RowShape kRow>
void convert_codes(const SpratWeight& weight, const SpratStored& stored, uint8_t* packed,
                   int64_t channel) {
  constexpr int kBytes = kRow.code_bytes();
  const Layout layout(weight);
  const int64_t row_bytes = channel < weight.n ? stored_row_bytes(weight) : 0;
  const int slot = channel % kStripChannels;
  for (int64_t row = 0; row < layout.rows; ++row) {
    uint8_t* planes = packed + layout.row_offset(channel / kStripChannels, row);
    uint8_t* codes = static_cast<uint8_t*>(stored.codes) + channel * row_bytes + row * kBytes;
    const int64_t left = row_bytes - row * kBytes;
    uint32_t stream[2] = {};
    const auto copy_stored = [&] {
      if (left >= kBytes) return copy<Pack>(codes, stream, kBytes);
      if (left > 0) copy<Pack>(codes, stream, left);
    };
    const auto copy_packed = [&] {
      for (int byte = 0; byte < kBytes; byte += kRow.plane_width(byte)) {
        const int width = kRow.plane_width(byte);
        copy<Pack>(reinterpret_cast<uint8_t*>(stream) + byte,
                   planes + byte * kStripChannels + slot * width, width);
      }
    };
    Pack ? copy_stored() : copy_packed();
    if constexpr (kRow.bits == 4 && !kRow.sparse) {
      // Each order is compiled apart, with constant shifts.
      stream[0] = deals_to_bytes(weight) ? deal_nibbles<Pack>(stream[0], true)
                                         : deal_nibbles<Pack>(stream[0], false);
    }
    Pack ? copy_packed() : copy_stored();
    if constexpr (kRow.sparse) {
      uint8_t padding = kFirstPositions * 0x11;
      uint8_t* positions = static_cast<uint8_t*>(stored.positions) + channel * layout.rows + row;
      copy<Pack>(channel < weight.n ? positions : &padding, planes + kRow.positions_offset() + slot,
                 1);
    }
  }
}

template <bool Pack, int Bits, int... Others>
auto converter_for(const SpratWeight& weight) {
  if constexpr (sizeof...(Others) > 0) {
    if (bits_of(weight.quant.element) != Bits) return converter_for<Pack, Others...>(weight);
  }
  // No format is dense with 16 bits, or sparse with other than 4, 8 or 16.
  return weight.quant.sparse ? convert_codes<Pack, RowShape{Bits, Bits % 4 == 0}>
                             : convert_codes<Pack, RowShape{Bits, Bits == 16}>;
}

template <bool Pack>
void convert(const SpratWeight& weight, const SpratStored& stored, uint8_t* packed,
             const SpratContext& context) {
  const Layout layout(weight);
  const auto convert_row = converter_for<Pack, 2, 3, 4, 5, 6, 8, 16>(weight);
  const int64_t channels = Pack ? layout.strips * kStripChannels : weight.n;
  parallel_each(context, channels, weight.k, [&](int64_t channel) {
    convert_row(weight, stored, packed, channel);
    for (int64_t group = 0; group < layout.groups; ++group) {
      uint8_t* record = packed + layout.record_offset(channel / kStripChannels, group);
      Record::convert<Pack>(weight, stored, channel, group, record);
    }
  });
  if (!has_channel_scales(weight)) return;
  copy<Pack>(stored.channel_scales, packed + layout.channel_scales_offset(),
             layout.channel_scale_bytes);
}

}  // namespace

void pack(const SpratWeight& weight, const SpratStored& from, void* to,
          const SpratContext& context) {
  ask_for_huge_pages(to, Layout(weight).bytes());
  convert<true>(weight, from, static_cast<uint8_t*>(to), context);
}

void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
            const SpratContext& context) {
  convert<false>(weight, to, static_cast<uint8_t*>(const_cast<void*>(from)), context);
}

}  // namespace sprat::cpu
