// Decoders of NF4 and its like, whose codes are indices into a table, for 16-bit inputs.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

// The table stays in registers. A byte permute looks four codes up in eight of its bytes.
struct RegisterTable {
  SPRAT_DEVICE static uint32_t pair(const ByteTables& tables, uint32_t word, int byte) {
    const uint32_t indices = (word & 0x77777777) >> byte / 2 * 16;
    const uint32_t is_upper = permute_bytes(word << 4, word, byte / 2 ? 0xfbea : 0xd9c8);
    const auto bytes_of = [&](const uint32_t* table) {
      return select_bits(is_upper, permute_bytes(table[2], table[3], indices),
                         permute_bytes(table[0], table[1], indices));
    };
    return __byte_perm(bytes_of(tables.low), bytes_of(tables.high), byte % 2 ? 0x7362 : 0x5140);
  }
};

// The values of every two codes, once for each lane so that no loads meet on a bank. It takes two
// instructions for a pair, where registers take five.
class SharedTable {
  static constexpr int kRowBytes = kPairTableBytes / 256;

 public:
  template <int Threads>
  SPRAT_DEVICE static void fill(const ByteTables& tables) {
#pragma unroll 2
    for (unsigned at = threadIdx.x; at < kPairTableBytes / sizeof(uint4); at += Threads) {
      const uint32_t values = RegisterTable::pair(tables, at * sizeof(uint4) / kRowBytes, 0);
      rows()[at] = {values, values, values, values};
    }
  }

  SPRAT_DEVICE static uint32_t pair(const ByteTables&, uint32_t word, int byte) {
    const uint32_t column = shared_address(rows()) + threadIdx.x % kWarpThreads * 4;
    const uint32_t address = __dp4a(word, uint32_t{kRowBytes} << 8 * byte, column);
    return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
  }

 private:
  SPRAT_DEVICE static uint4* rows() {
    __shared__ uint4 table[kPairTableBytes / sizeof(uint4)];
    return table;
  }
};

template <class Half, class Table>
class TableLookUp : public DecoderDefaults<Atom<Half::kElement>, 4> {
 public:
  static constexpr int kScaleBytes = 4, kUsualGroup = kChunkInputs;
  static constexpr bool kChannelScales = false, kScalesAccumulators = true;
  float2 scales;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* record, const uint8_t*) {
    tables_ = &gemm.tables;
    scales = *reinterpret_cast<const float2*>(record);
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    return Table::pair(*tables_, words[reg / 4], reg % 4);
  }

 private:
  const ByteTables* tables_;
};

// The same, times the scale, which is in two halves so that it adds no rounding of its own.
template <class Half, class Table = RegisterTable>
class TableDecoder : public TableLookUp<Half, Table> {
  using Base = TableLookUp<Half, Table>;

 public:
  static constexpr bool kScalesAccumulators = false;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* record, const uint8_t* zeros) {
    Base::load_group(gemm, record, zeros);
    high_ = Half::round(this->scales);
    const float2 rounded = Half::widen(high_);
    low_ = Half::round({this->scales.x - rounded.x, this->scales.y - rounded.y});
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const auto values = as_pair<Half>(Base::reg(words, reg));
    return pair_bits(__hfma2(values, of_channel<Half>(high_, reg),
                             __hmul2(values, of_channel<Half>(low_, reg))));
  }

 private:
  typename Half::Pair high_, low_;
};

template <class Half, class Table>
struct ForFewTokens<TableDecoder<Half, Table>> : std::type_identity<TableLookUp<Half, Table>> {};

template <class Half>
struct ForSharedTable<TableDecoder<Half>> : std::type_identity<TableDecoder<Half, SharedTable>> {};

}  // namespace sprat::cuda
