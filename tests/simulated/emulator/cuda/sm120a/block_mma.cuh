// Takes the place of the block-scaled mma.sync of 12.x on other GPUs. Which lane holds what comes
// from CUTLASS's description of the instruction, and not from the kernel that is tested.
#pragma once

#include <cute/tensor.hpp>

#include <cute/atom/mma_traits_sm120.hpp>

#include "cuda/common/ptx.cuh"
#include "numeric/microscaling.h"

namespace sprat::cuda::blackwell {

inline std::string probe_block_mma(int) { return "an emulated mma.sync"; }

// One operand of a warp, times its scales, by row and input.
template <class Code, class Scale, int Block, int Rows, int Inputs>
struct ScaledOperand {
  static constexpr int kBits = cute::sizeof_bits_v<Code>;
  uint8_t codes[Inputs * Rows];
  uint32_t scales[Rows];

  template <class Layout, class ScaleLayout>
  __device__ void take(const uint32_t* words, uint32_t scale_word, int lane, bool gives_scales) {
    for (int value = 0; value < cute::size<1>(Layout{}); ++value) {
      const int bit = value * kBits;
      codes[Layout{}(lane, value)] = words[bit / 32] >> bit % 32 & (1 << kBits) - 1;
    }
    if (gives_scales) scales[ScaleLayout{}(lane, 0)] = scale_word;
  }

  __device__ float code(int row, int input) const {
    return Code::bitcast(codes[input * Rows + row]);
  }
  __device__ double scale(int row, int block) const {
    return float(Scale::bitcast(uint8_t(scales[row] >> 8 * block)));
  }
};

template <int Element, int Block>
__device__ __noinline__ float4 emulated_products(uint4 a_words, uint2 b_words, uint32_t a_scales,
                                                 uint32_t b_scales) {
  namespace instructions = cute::SM120::BLOCKSCALED;
  constexpr bool kIsFp8 = Element == SPRAT_E4M3;
  using Code = std::conditional_t<kIsFp8, cutlass::float_e4m3_t, cutlass::float_e2m1_t>;
  using Scale =
      std::conditional_t<Block == kMxBlock, cutlass::float_ue8m0_t, cutlass::float_ue4m3_t>;
  using Traits = cute::MMA_Traits<
      std::conditional_t<kIsFp8, instructions::SM120_16x8x32_TN_VS<Code, Code, float, Scale, Block>,
                         instructions::SM120_16x8x64_TN_VS<Code, Code, float, Scale, Block>>>;
  constexpr int kInputs = cute::size<2>(typename Traits::Shape_MNK{}), kWarps = 8;
  __shared__ ScaledOperand<Code, Scale, Block, 16, kInputs> of_a[kWarps];
  __shared__ ScaledOperand<Code, Scale, Block, 8, kInputs> of_b[kWarps];
  const int lane = threadIdx.x % 32;
  auto& a = of_a[threadIdx.x / 32];
  auto& b = of_b[threadIdx.x / 32];
  const uint32_t words[] = {a_words.x, a_words.y, a_words.z, a_words.w, b_words.x, b_words.y};
  // With thread selectors of 0, a quad's first two lanes give a's scales, and its first b's.
  __syncwarp();
  a.template take<typename Traits::ALayout, typename Traits::SFALayout>(words, a_scales, lane,
                                                                        lane % 4 < 2);
  b.template take<typename Traits::BLayout, typename Traits::SFBLayout>(words + 4, b_scales, lane,
                                                                        lane % 4 == 0);
  __syncwarp();
  const auto product = [&](int value) {
    const int place = typename Traits::CLayout{}(lane, value), row = place % 16,
              column = place / 16;
    double total = 0;
#pragma unroll 1
    for (int block = 0; block < kInputs / Block; ++block) {
      float sum = 0;
#pragma unroll 1
      for (int input = block * Block; input < (block + 1) * Block; ++input)
        sum += a.code(row, input) * b.code(column, input);
      total += sum * a.scale(row, block) * b.scale(column, block);
    }
    return float(total);
  };
  return {product(0), product(1), product(2), product(3)};
}

template <int Element, int Block>
SPRAT_DEVICE void multiply_blocks(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b,
                                  uint32_t a_scales, uint32_t b_scales) {
  const float4 more =
      emulated_products<Element, Block>({a[0], a[1], a[2], a[3]}, {b[0], b[1]}, a_scales, b_scales);
  sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
}

}  // namespace sprat::cuda::blackwell
