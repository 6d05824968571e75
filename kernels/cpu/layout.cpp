#include "cpu/layout.h"

#include <sys/mman.h>

#include <cstring>

#include "cpu/parallel.h"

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

template <bool Pack, bool IntegerInputs>
uint32_t deal_nibbles(uint32_t word) {
  uint32_t dealt = 0;
  for (int input = 0; input < kRowInputs; ++input) {
    const int stored = 4 * input, packed = nibble_bit(input, IntegerInputs);
    dealt |= (word >> (Pack ? stored : packed) & 15) << (Pack ? packed : stored);
  }
  return dealt;
}

// One channel's codes. Padding is packed as zeros.
template <bool Pack, int Bits>
void convert_codes(const SpratWeight& weight, const SpratStored& stored, uint8_t* packed,
                   int64_t channel) {
  const Layout layout(weight);
  const int64_t row_bytes = channel < weight.n ? stored_row_bytes(weight) : 0;
  const int slot = channel % kStripChannels;
  uint8_t* codes = static_cast<uint8_t*>(stored.codes) + channel * row_bytes;
  const auto copy = [](void* to, const void* from, int64_t bytes) {
    if (bytes >= Bits) {
      std::memcpy(to, from, Bits);
    } else if (bytes > 0) {
      std::memcpy(to, from, bytes);
    }
  };
  for (int64_t row = 0; row < layout.rows; ++row) {
    uint8_t* first = packed + layout.row_offset(channel / kStripChannels, row);
    uint32_t& word = reinterpret_cast<uint32_t*>(first)[slot];
    uint8_t* rest = first + kRowWordsBytes + slot * (Bits - 4);
    uint32_t stream[2] = {};
    if constexpr (Pack) {
      copy(stream, codes + row * Bits, row_bytes - row * Bits);
    } else {
      stream[0] = word;
      std::memcpy(stream + 1, rest, Bits - 4);
    }
    if constexpr (Bits == 4) {
      stream[0] = weight.input_element ? deal_nibbles<Pack, true>(stream[0])
                                       : deal_nibbles<Pack, false>(stream[0]);
    }
    if constexpr (Pack) {
      word = stream[0];
      std::memcpy(rest, stream + 1, Bits - 4);
    } else {
      copy(codes + row * Bits, stream, row_bytes - row * Bits);
    }
  }
}

template <bool Pack>
void convert(const SpratWeight& weight, const SpratStored& stored, uint8_t* packed,
             const SpratContext& context) {
  const Layout layout(weight);
  const int bits = bits_of(weight.element);
  const auto convert_row = bits == 4   ? convert_codes<Pack, 4>
                           : bits == 5 ? convert_codes<Pack, 5>
                           : bits == 6 ? convert_codes<Pack, 6>
                                       : convert_codes<Pack, 8>;
  const int64_t channels = Pack ? layout.strips * kStripChannels : weight.n;
  parallel_each(context, channels, weight.k, [&](int64_t channel) {
    convert_row(weight, stored, packed, channel);
    for (int64_t group = 0; group < layout.groups; ++group) {
      uint8_t* record = packed + layout.record_offset(channel / kStripChannels, group);
      if constexpr (Pack) {
        Record::pack(weight, stored, channel, group, record);
      } else {
        Record::unpack(weight, record, channel, group, stored);
      }
    }
  });
  if (!has_channel_scales(weight)) return;
  void* scales = packed + layout.channel_scales_offset();
  std::memcpy(Pack ? scales : stored.channel_scales, Pack ? stored.channel_scales : scales,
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
