// Dequantizes with the mainloops' decoders, which take a fifth of the instructions of pack.cu's.
#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/output.cuh"
#include "cuda/common/warp_mma.cuh"
#include "cuda/decoders/table.cuh"
#include "numeric/dequantize.h"

namespace sprat::cuda {
namespace {

constexpr int kFragments = kPanelChannels / kFragmentChannels;
constexpr int kThreads = kFragments * kWarpThreads;
constexpr int kChunkPieces = kChunkInputs / kRowInputs;  // Of 16 bytes, in a channel.

// A warp's fragment of a chunk, by operand row. The padding keeps rows in different banks.
using Fragment = uint4[kFragmentChannels][kChunkPieces + 1];

template <class Decoder>
SPRAT_DEVICE void decode_fragment(const Gemm& gemm, int panel, int chunk, int warp, int lane,
                                  Fragment& to) {
  using Half = std::conditional_t<Decoder::Atom::kInput == SPRAT_BF16, Bf16, Fp16>;
  const int slot = warp * kFragmentChannels + lane_channel(lane);
  typename Decoder::LaneWords words;
  load_lane_words<Decoder>(words,
                           gemm.packed + gemm.layout.chunk_offset(panel, chunk) +
                               warp * gemm.layout.chunk.fragment_bytes(),
                           lane);
  float2 scales{1, 1};
  if constexpr (Decoder::kChannelScales)
    scales = *reinterpret_cast<const float2*>(gemm.channel_scales + panel * kPanelChannels + slot);
  Decoder decoder;
#pragma unroll
  for (int reg = 0; reg < 2 * kChunkPieces; ++reg) {
    const int input = reg / 2 * kRowInputs;
    if (reg % 2 == 0 && input % Decoder::kLeastGroup == 0) {
      const uint8_t* record =
          gemm.packed +
          gemm.layout.record_offset(panel, (chunk * kChunkInputs + input) >> gemm.group_shift);
      decoder.load_group(gemm, record + Decoder::kScaleBytes * slot,
                         record + Record::kZerosOffset + slot);
    }
    uint32_t pair = decoder.reg(words, reg);
    if constexpr (Decoder::kChannelScales || Decoder::kAccumulatorFactor != 1) {
      const float2 values = Half::widen(as_pair<Half>(pair));
      const float scale = (reg % 2 ? scales.y : scales.x) * Decoder::kAccumulatorFactor;
      pair = pair_bits(Half::round({values.x * scale, values.y * scale}));
    }
    reinterpret_cast<uint32_t*>(&to[reg % 2 * 8 + lane / 4][reg / 2])[lane % 4] = pair;
  }
}

// A CTA takes a K tile of a panel.
template <class Decoder>
__global__ void __launch_bounds__(kThreads)
    decode_k_tile(const __grid_constant__ Gemm gemm, const ChunkGrid grid, const SpratSlab slab) {
#if __CUDA_ARCH__ < 800
  constexpr bool kCanRun = Decoder::Atom::kInput != SPRAT_BF16;
#else
  constexpr bool kCanRun = true;
#endif
  if constexpr (kCanRun) {
    __shared__ Fragment fragments[kFragments][2];
    const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
    const int panel = grid.panel(2 * blockIdx.x), chunk = grid.chunk(2 * blockIdx.x);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      decode_fragment<Decoder>(gemm, panel, chunk + half, warp, lane, fragments[warp][half]);
    __syncwarp();
    const int piece = lane % (2 * kChunkPieces), odd = lane / (2 * kChunkPieces);
    const int input = (chunk - grid.first_chunk) * kChunkInputs + piece * kRowInputs;
#pragma unroll
    for (int row = 0; row < kFragmentChannels / 2; ++row) {
      const int channel =
          (panel - grid.first_panel) * kPanelChannels + warp * kFragmentChannels + 2 * row + odd;
      if (channel >= slab.channels || input >= slab.inputs) continue;
      static_cast<uint4*>(slab.values)[(channel * slab.inputs + input) / kRowInputs] =
          fragments[warp][piece / kChunkPieces][odd * 8 + row][piece % kChunkPieces];
    }
  }
}

using Kernel = void(Gemm, ChunkGrid, SpratSlab);

template <class Decoder>
constexpr Kernel* kernel_of() {
  if constexpr (is_half(Decoder::Atom::kInput) && !Decoder::Atom::kSparse) {
    return decode_k_tile<Decoder>;
  } else {
    return nullptr;
  }
}

template <class... Each>
Kernel* nth_kernel(DecoderList<Each...>, int number) {
  return std::array{kernel_of<Each>()...}[number];
}

}  // namespace

void CommonBackend::dequantize(const SpratWeight& weight, const void* from, const SpratSlab& slab,
                               const SpratContext& context) {
  const bool is_bf16 = slab.element == SPRAT_BF16;
  const bool may_decode = !slab.is_exact && is_half(slab.element) &&
                          slab.inputs % kRowInputs == 0 &&
                          !(is_bf16 && code_architecture(context.device) < 80);
  Kernel* const kernel =
      may_decode ? nth_kernel(Table::List{}, decoder_number(weight, is_bf16)) : nullptr;
  if (!kernel) return dequantize_exactly(weight, from, slab, context);
  SpratProblem problem{};
  problem.weight = weight, problem.packed = from, problem.element = slab.element;
  const ChunkGrid grid = ChunkGrid::of(slab);
  enter_device(context.device);
  Launch{grid.count() / 2, kThreads}(context.stream, kernel, Gemm(problem), grid, slab);
}

}  // namespace sprat::cuda
