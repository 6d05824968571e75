// Decoders of NF4 and its like, whose codes are indices into a table, for 16-bit inputs.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace sprat::cuda {

// The table stays in registers. A byte permute looks four codes up in eight of its bytes.
template <class Half>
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
    const uint32_t word = words[reg / 4], half = reg % 4 / 2;
    const uint32_t indices = (word & 0x77777777) >> 16 * half;
    const uint32_t is_upper = permute_bytes(word << 4, word, half ? 0xfbea : 0xd9c8);
    const auto bytes_of = [&](const uint32_t* table) {
      return select_bits(is_upper, permute_bytes(table[2], table[3], indices),
                         permute_bytes(table[0], table[1], indices));
    };
    return __byte_perm(bytes_of(tables_->low), bytes_of(tables_->high), reg % 2 ? 0x7362 : 0x5140);
  }

 private:
  const ByteTables* tables_;
};

// The same, times the scale, which is in two halves so that it adds no rounding of its own.
template <class Half>
class TableDecoder : public TableLookUp<Half> {
 public:
  static constexpr bool kScalesAccumulators = false;

  SPRAT_DEVICE void load_group(const Gemm& gemm, const uint8_t* record, const uint8_t* zeros) {
    TableLookUp<Half>::load_group(gemm, record, zeros);
    high_ = Half::round(this->scales);
    const float2 rounded = Half::widen(high_);
    low_ = Half::round({this->scales.x - rounded.x, this->scales.y - rounded.y});
  }

  SPRAT_DEVICE uint32_t reg(const uint32_t* words, int reg) const {
    const auto values = as_pair<Half>(TableLookUp<Half>::reg(words, reg));
    return pair_bits(__hfma2(values, of_channel<Half>(high_, reg),
                             __hmul2(values, of_channel<Half>(low_, reg))));
  }

 private:
  typename Half::Pair high_, low_;
};

template <class Half>
struct ForFewTokens<TableDecoder<Half>> : std::type_identity<TableLookUp<Half>> {};

}  // namespace sprat::cuda
