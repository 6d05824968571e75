// The C contract between the binding and a back end.
//
// A back end is a shared library that exports `sprat_backend` and nothing else. It allocates no
// device memory, keeps no state between calls, and queues its work on the caller's stream.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Raise this with every change to this file.
#define SPRAT_ABI_VERSION 11

#define SPRAT_MOST_EXPERTS 1024

// A plan under which a token's output has the same bits wherever it stands, in any batch.
#define SPRAT_BATCH_INVARIANT (-1)

// Mirrored by `Element` in python/sprat/formats/elements.py.
enum SpratElement {
  SPRAT_NONE,
  SPRAT_FP32,
  SPRAT_FP16,
  SPRAT_BF16,
  SPRAT_INT4,
  SPRAT_INT8,
  SPRAT_E4M3,
  SPRAT_E5M2,
  SPRAT_E3M2,
  SPRAT_E2M3,
  SPRAT_E2M2,
  SPRAT_E3M1,
  SPRAT_E2M1,
  SPRAT_E8M0,
  SPRAT_INT3,
  SPRAT_INT2,
  SPRAT_NF4,
  SPRAT_FP4  // bitsandbytes' own, which is not E2M1.
};

// Mirrored by `ACTIVATIONS` in python/sprat/formats/activations.py.
enum SpratActivation { SPRAT_IDENTITY, SPRAT_RELU, SPRAT_RELU2, SPRAT_GELU, SPRAT_SILU };

enum SpratDeviceType { SPRAT_CPU, SPRAT_GPU };

// One scale for every `group_rows` x `group_k` values. Each row holds a copy of its own.
typedef struct SpratScale {
  int16_t element;  // SPRAT_NONE if there is no such scale.
  int16_t group_rows;
  int16_t group_k;  // 0 for a whole row.
} SpratScale;

// How one operand is quantized. Mirrored by `Quant` in python/sprat/formats/quant.py.
typedef struct SpratQuant {
  int16_t element;  // SPRAT_NONE for activations that stay as they come.
  int16_t zero_point;
  int16_t sparse;  // 1 for 2:4.
  SpratScale group_scale;
  SpratScale row_scale;  // Of a weight's channel, or of a token.
} SpratQuant;

// An [experts, n, k] weight and its format. Operators take its bytes as a list of integers.
typedef struct SpratWeight {
  int64_t experts;  // 1 for a dense layer.
  int64_t n;
  int64_t k;
  SpratQuant quant;
  SpratQuant activation;
} SpratWeight;

// The portable form of docs/formats.md: contiguous row-major arrays, experts first, or null.
typedef struct SpratStored {
  void* codes;
  void* scales;
  void* zeros;
  void* channel_scales;
  void* positions;
} SpratStored;

// Channels 2i and 2i + 1 are a gate and an up, and make output i:
//   activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
// SPRAT_SILU is here g * sigmoid(slope * g + cubic * g^3), which also covers GELU's tanh form.
typedef struct SpratGate {
  int32_t is_on;
  float limit, up_offset, slope, cubic;
} SpratGate;

// activation(sum * token scale * the weight's channel scale + bias)
typedef struct SpratEpilogue {
  const float* token_scales;  // [m], if the activations come quantized.
  const void* bias;           // [experts, n], or null.
  int32_t bias_element;
  int32_t activation;
  // For sparse activations, which are the problem's sparse FP8 "weight", with the layer's own as x:
  // y is then [n, m], and the bias is [m] in fp32.
  int32_t transposed;
  SpratGate gate;
} SpratEpilogue;

// Rows of x that follow one another, and go to one expert.
typedef struct __attribute__((aligned(16))) SpratRowTile {
  int32_t expert, begin, end;
} SpratRowTile;

// For a grouped GEMM, whose rows are sorted by expert. All zeros for a dense one.
typedef struct SpratRouting {
  SpratRowTile* tiles;  // On the device, as is their count. It has room for one a row.
  int32_t* tile_count;
  int32_t tile_rows;  // The most in a tile. Rows that are in none are not computed.
  // For planning: the rows are of this many tokens, which chose among this many experts.
  int32_t tokens, choices;
  int32_t is_settled;  // An earlier GEMM on the stream has read these tiles.
} SpratRouting;

// Turns each whole block of a token by Sylvester's Hadamard matrix, with a sign for each of its
// rows, and rounds the result to x's type.
typedef struct SpratRotation {
  const int8_t* signs;  // [width], on the device and 8-byte aligned, or null for none.
  int32_t width;        // 16 or 64.
} SpratRotation;

// y = epilogue(x W^T), with m > 0. Rows of x may have any stride and alignment; y is contiguous.
// Activations with a row scale alone come quantized, one value a byte. `gemm` quantizes any others.
typedef struct SpratProblem {
  SpratWeight weight;
  const void* packed;
  int64_t m;
  const void* x;
  int64_t x_stride;  // In elements.
  void* y;
  int32_t element;  // Of y, and of x unless that is quantized.
  SpratEpilogue epilogue;
  SpratRouting routing;
  // 0 or SPRAT_BATCH_INVARIANT leaves it to the planner, and p forces the p-th of its candidates.
  int32_t plan;
  const float* fixed_scale;  // As in SpratActivations, for a row scale that `gemm` applies.
  SpratRotation rotation;    // Before `gemm` quantizes to MX or NVFP4.
  // [m], or null. A grouped `gemm` that quantizes x can take these rows of it, in this order.
  const int32_t* row_tokens;
} SpratProblem;

// Quantizes m > 0 tokens of k floats to codes, one a byte and contiguous, and a scale for each
// token.
typedef struct SpratActivations {
  int64_t m;
  int64_t k;
  const void* x;
  int64_t x_stride;
  int32_t x_element;
  int32_t code_element;
  void* codes;
  float* scales;
  // On the device, or null. Every finite token gets it, and may saturate.
  const float* fixed_scale;
  SpratRotation rotation;  // Applied first.
} SpratActivations;

// The same to FP8, keeping two of every four. The result is a packed sparse weight of m channels,
// at `codes`; `scales` is not used.
typedef struct SpratSparseActivations {
  SpratActivations activations;
  int32_t by_magnitude;  // Or else by value.
  int32_t relu2;         // Applied first.
} SpratSparseActivations;

// A slot is one of a token's choices of an expert. There are from 1 to 2^30.
typedef struct SpratSlots {
  int32_t tokens, top_k;
  int32_t* rows;  // [tokens, top_k]: each one's row in the grouped GEMMs, or -1.
} SpratSlots;

// Sorts the slots by expert: writes their rows and the routing's tiles, and gathers x.
typedef struct SpratRouteJob {
  SpratSlots slots;
  SpratRouting routing;
  const void* ids;  // [tokens, top_k]. One outside [0, experts) gets no row.
  int32_t id_bytes, experts;
  const void* x;
  int64_t k, x_stride;
  int32_t x_bytes;        // Of one input.
  const int32_t* orders;  // [experts, k], or null. Input i of a row is its token's order[i].
  const float* scales;    // Of the tokens, or null.
  void* gathered;         // [slots, k], contiguous and 16-byte aligned.
  float* gathered_scales;
  int32_t* row_tokens;  // [slots], or null. Each row's token, in place of gathering x.
} SpratRouteJob;

// sums[token] = the sum over its slots, in order, of weight * y[row]. Both are 16-byte aligned.
typedef struct SpratCombineJob {
  SpratSlots slots;
  const void* weights;  // [tokens, top_k]
  int32_t weight_element, element;
  int64_t n;
  const void* y;
  void* sums;
} SpratCombineJob;

// Dequantizes a window of each expert. It is not empty, and starts at multiples of 128.
typedef struct SpratSlab {
  int64_t first_channel, first_input, channels, inputs;
  void* values;  // [experts, channels, inputs], contiguous and 16-byte aligned.
  int32_t element;
  int32_t is_exact;  // Or else they may be as `gemm` rounds them, where that is faster.
} SpratSlab;

// Dequantizes count > 0 channels of a dense weight, as an embedding does.
typedef struct SpratLookUp {
  const int64_t* ids;  // One outside [0, n) gives NaN.
  int64_t count;
  void* rows;  // [count, k], contiguous and 16-byte aligned.
  int32_t element;
} SpratLookUp;

typedef void (*SpratRangeTask)(int64_t begin, int64_t end, void* closure);

// Where to run: a device and stream for a GPU, the host's thread pool for the CPU.
typedef struct SpratContext {
  int32_t device;
  void* stream;
  void (*parallel_for)(int64_t count, int64_t grain, SpratRangeTask task, void* closure);
} SpratContext;

// Null on success. Otherwise the cause, valid until this thread's next call to this back end.
typedef const char* SpratError;

typedef struct SpratBackend {
  uint32_t abi_version;  // First in every version.
  int32_t device_type;
  const char* architectures;  // What it holds code for, such as "sm_80 compute_80" or "gfx942".
  const char* layout;  // Back ends that name the same layout read each other's packed weights.

  // Fails if the back end cannot run on this device; else names the code that would run.
  SpratError (*probe)(int32_t device, const char** kernel);
  SpratError (*quantize_activations)(const SpratActivations* activations,
                                     const SpratContext* context);
  SpratError (*sparsify_activations)(const SpratSparseActivations* job,
                                     const SpratContext* context);
  // The functions below are called only for weights that this accepts.
  SpratError (*supports)(const SpratWeight* weight, int32_t element, int32_t device);

  int64_t (*packed_bytes)(const SpratWeight* weight);
  SpratError (*pack)(const SpratWeight* weight, const SpratStored* from, void* to,
                     const SpratContext* context);
  SpratError (*unpack)(const SpratWeight* weight, const void* from, const SpratStored* to,
                       const SpratContext* context);
  SpratError (*dequantize)(const SpratWeight* weight, const void* from, const SpratSlab* slab,
                           const SpratContext* context);

  // The workspace is the caller's, uninitialised, 64-byte aligned, and used by this call alone.
  // Its size may be asked for before x exists: a null x is then one that will be aligned.
  SpratError (*workspace_bytes)(const SpratProblem* problem, const SpratContext* context,
                                int64_t* bytes);
  SpratError (*gemm)(const SpratProblem* problem, void* workspace, const SpratContext* context);

  // For the routing of a problem whose `tokens` and `choices` are set.
  int32_t (*tile_rows)(const SpratProblem* problem);
  SpratError (*route)(const SpratRouteJob* job, const SpratContext* context);
  SpratError (*combine)(const SpratCombineJob* job, const SpratContext* context);

  SpratError (*look_up)(const SpratWeight* weight, const void* from, const SpratLookUp* job,
                        const SpratContext* context);
} SpratBackend;

const SpratBackend* sprat_backend(void);

#ifdef __cplusplus
}
#endif
