#include "cpu/layout.h"

#include <sys/mman.h>

#include "cpu/parallel.h"

namespace sprat::cpu {

namespace {

constexpr int kWordPairs = kWordCodes / 2;

// Decoding streams every weight once a token, and with small pages waits on page-table walks. This
// is only advice, and must come before the memory is first written.
void ask_for_huge_pages(void* memory, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = round_up(address, kHugePage),
                  end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace

void pack(const SpratWeight& weight, const SpratStored& from, void* to,
          const SpratContext& context) {
  const Layout layout(weight);
  ask_for_huge_pages(to, layout.bytes());
  parallel_each(context, layout.strips * kStripChannels, weight.k, [=](int64_t channel) {
    const int64_t strip = channel / kStripChannels;
    uint32_t* words = static_cast<uint32_t*>(to) + channel % kStripChannels;
    for (int64_t row = 0; row < layout.word_rows; ++row) {
      uint32_t word = 0;
      for (int slot = 0; slot < kWordPairs; ++slot) {
        word |= pair_into_word(stored_pair(weight, from, channel, row * kWordPairs + slot), slot);
      }
      words[layout.word_index(strip, row)] = word;
    }
    for (int64_t group = 0; group < layout.groups; ++group) {
      Record::pack(weight, from, channel, group,
                   static_cast<uint8_t*>(to) + layout.record_offset(strip, group));
    }
  });
}

void unpack(const SpratWeight& weight, const void* from, const SpratStored& to,
            const SpratContext& context) {
  const Layout layout(weight);
  const int64_t pairs = stored_row_bytes(weight);
  parallel_each(context, weight.n, weight.k, [=](int64_t channel) {
    const int64_t strip = channel / kStripChannels;
    const uint32_t* words = static_cast<const uint32_t*>(from) + channel % kStripChannels;
    uint8_t* codes = static_cast<uint8_t*>(to.codes) + channel * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      codes[pair] =
          pair_from_word(words[layout.word_index(strip, pair / kWordPairs)], pair % kWordPairs);
    }
    for (int64_t group = 0; group < layout.groups; ++group) {
      Record::unpack(weight, static_cast<const uint8_t*>(from) + layout.record_offset(strip, group),
                     channel, group, to);
    }
  });
}

}  // namespace sprat::cpu
