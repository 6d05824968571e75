// One chunk's codes in shared memory, between the rows of the portable form and its lanes' words.
#pragma once

#include "cuda/common/lane_words.h"
#include "cuda/common/ptx.cuh"
#include "numeric/dequantize.h"

namespace sprat::cuda {

// A thread for each lane of each fragment.
constexpr int kChunkThreads = kPanelChannels / kFragmentChannels * kWarpThreads;
constexpr int kChunkRows = kChunkInputs / kRowInputs;

class ChunkCodes {
 public:
  // The codes of one row of eight inputs, as a stream of bits.
  SPRAT_DEVICE uint64_t stream(const SpratQuant& quant, int slot, int row) const {
    const int bits = bits_of(quant.element), count = kRowInputs >> quant.sparse;
    uint64_t result = 0;
#pragma unroll
    for (int at = 0; at < kRowInputs; ++at) {
      if (at < count) result |= uint64_t{codes_[slot][row * count + at]} << at * bits;
    }
    return result;
  }

  SPRAT_DEVICE void set_stream(const SpratQuant& quant, int slot, int row, uint64_t stream) {
    const int bits = bits_of(quant.element), count = kRowInputs >> quant.sparse;
#pragma unroll
    for (int at = 0; at < kRowInputs; ++at) {
      if (at < count) codes_[slot][row * count + at] = stream >> at * bits & ((1 << bits) - 1);
    }
  }

  // This thread's words of the chunk, either way. Each kind has code of its own, so that all the
  // places of its bits are constants.
  template <bool Pack>
  SPRAT_DEVICE void convert(const SpratWeight& weight, ChunkShape shape, uint8_t* chunk) {
    const int element = weight.quant.element, bits = bits_of(element);
    const Lane lane{shape, chunk, weight.quant.sparse, Recoding(weight)};
    if (byte_input_element(weight)) {
      return bits == 4 ? convert<Pack, SPRAT_INT4, true>(lane)
                       : convert<Pack, SPRAT_INT8, true>(lane);
    }
    if (element == SPRAT_INT2) return convert<Pack, SPRAT_INT2, false>(lane);
    if (element == SPRAT_INT3) return convert<Pack, SPRAT_INT3, false>(lane);
    if (has_value_table(element)) return convert<Pack, SPRAT_NF4, false>(lane);
    if (element == SPRAT_INT4) return convert<Pack, SPRAT_INT4, false>(lane);
    if (element == SPRAT_INT8) return convert<Pack, SPRAT_INT8, false>(lane);
    // Floats of one width lie alike.
    if (bits == 4) return convert<Pack, SPRAT_E2M1, false>(lane);
    if (bits == 5) return convert<Pack, SPRAT_E2M2, false>(lane);
    if (bits == 6) return convert<Pack, SPRAT_E3M2, false>(lane);
    if (bits == 8) return convert<Pack, SPRAT_E4M3, false>(lane);
    convert<Pack, SPRAT_FP16, false>(lane);
  }

 private:
  struct Lane {
    ChunkShape shape;
    uint8_t* chunk;
    int sparse;
    Recoding recoding;
  };

  template <bool Pack, int Element, bool ByteInputs>
  SPRAT_DEVICE void convert(const Lane& lane) {
    constexpr int kBits = bits_of(Element), kSlots = ByteInputs ? 4 : 2;
    constexpr int kRegisters = 32 / kSlots / (kBits == 16 ? 2 : 1), kWords = at_most(kBits, 8);
    constexpr int kRun = has_bits_apart(Element) ? 1 : kBits;
    constexpr bool kMayZigzag = ByteInputs && kBits == 4;
    const int fragment = threadIdx.x / kWarpThreads, index = threadIdx.x % kWarpThreads;
    const int registers = 32 / kSlots >> lane.sparse, code_words = kBits >> lane.sparse;
    auto* packed = reinterpret_cast<uint32_t*>(lane.chunk + fragment * lane.shape.fragment_bytes());
    uint32_t words[kWords] = {};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (!Pack && word < code_words) words[word] = packed[lane.shape.word_index(word, index)];
    }
#pragma unroll
    for (int at = 0; at < kRegisters * kSlots; ++at) {
      const int reg = at / kSlots, slot = at % kSlots;
      if (reg >= registers) continue;
      uint16_t& code = codes_[fragment * kFragmentChannels + index / 4 * 2 + reg % 2]
                             [(reg / 2 * 4 + index % 4) * kSlots + slot];
      uint32_t value = Pack ? lane.recoding.packed(code, kMayZigzag) : 0;
#pragma unroll
      for (int bit = 0; bit < kBits; bit += kRun) {
        const BitPlace place = ByteInputs ? place_for_bytes(kBits, reg, slot, bit)
                                          : place_for_halves(Element, reg, slot, bit);
        if (Pack) words[place.word] |= (value >> bit & ((1 << kRun) - 1)) << place.bit;
        if (!Pack) value |= (words[place.word] >> place.bit & ((1 << kRun) - 1)) << bit;
      }
      if (!Pack) code = lane.recoding.stored(value, kMayZigzag);
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (Pack && word < code_words) packed[lane.shape.word_index(word, index)] = words[word];
    }
  }

  uint16_t codes_[kPanelChannels][kChunkInputs + 4];  // Padded, so that lanes use other banks.
};

// The byte of a packed chunk that has the positions of one row of eight inputs.
SPRAT_DEVICE uint8_t& positions_in(uint8_t* chunk, const SpratWeight& weight, ChunkShape shape,
                                   int slot, int row) {
  const BitPlace place =
      place_of_positions(shape, token_element(weight), slot % kFragmentChannels, 2 * row);
  return chunk[slot / kFragmentChannels * shape.fragment_bytes() + 4 * place.word + place.bit / 8];
}

}  // namespace sprat::cuda
