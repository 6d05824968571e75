// The warpgroup multiply: 64 channels from registers, times tokens from shared memory.
#pragma once

#include "cuda/common/atom.h"
#include "cuda/common/ptx.cuh"

namespace sprat::cuda::sm90a {

// Describes rows of 128 bytes in the copy engine's 128-byte swizzle, `offset` bytes after `base`.
SPRAT_DEVICE uint64_t swizzled_rows(uint32_t base, int offset) {
  constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32, kSwizzle128 = uint64_t{1} << 62;
  return ((base & 0x3ffff) / 16 + (offset >> 4)) | kEightRowStride | kSwizzle128;
}

// Describes matrices of 8 rows of 16 bytes, four in a row along K, with no swizzle.
SPRAT_DEVICE uint64_t plain_matrices(uint32_t base, int offset) {
  constexpr uint64_t kAlongK = uint64_t{128 / 16} << 16, kEightRowStride = uint64_t{512 / 16} << 32;
  return ((base & 0x3ffff) / 16 + offset / 16) | kAlongK | kEightRowStride;
}

// Registers written before this may be read by the multiplies after it.
SPRAT_DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SPRAT_DEVICE void commit_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int StillRunning>
SPRAT_DEVICE void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// Stops the compiler from moving the computation or the use of registers across this point.
template <class Value, int Count>
SPRAT_DEVICE void pin(Value (&registers)[Count]) {
#pragma unroll
  for (Value& value : registers) {
    if constexpr (std::is_integral_v<Value>) {
      asm volatile("" : "+r"(value));
    } else {
      asm volatile("" : "+f"(value));
    }
  }
}

template <int Tokens>
struct Width {};

// The instruction names every accumulator, and only the preprocessor can spell such a list.
// clang-format off
#define SPRAT_4_AT(c, i) c(accumulators[i]), c(accumulators[i + 1]), c(accumulators[i + 2]), c(accumulators[i + 3])
#define SPRAT_8_AT(c, i) SPRAT_4_AT(c, i), SPRAT_4_AT(c, i + 4)
#define SPRAT_16_AT(c, i) SPRAT_8_AT(c, i), SPRAT_8_AT(c, i + 8)
#define SPRAT_ALL_4(c) SPRAT_4_AT(c, 0)
#define SPRAT_ALL_8(c) SPRAT_ALL_4(c), SPRAT_4_AT(c, 4)
#define SPRAT_ALL_16(c) SPRAT_ALL_8(c), SPRAT_8_AT(c, 8)
#define SPRAT_ALL_24(c) SPRAT_ALL_16(c), SPRAT_8_AT(c, 16)
#define SPRAT_ALL_32(c) SPRAT_ALL_24(c), SPRAT_8_AT(c, 24)
#define SPRAT_ALL_40(c) SPRAT_ALL_32(c), SPRAT_8_AT(c, 32)
#define SPRAT_ALL_48(c) SPRAT_ALL_40(c), SPRAT_8_AT(c, 40)
#define SPRAT_ALL_64(c) SPRAT_ALL_48(c), SPRAT_16_AT(c, 48)
#define SPRAT_ALL_72(c) SPRAT_ALL_64(c), SPRAT_8_AT(c, 64)
#define SPRAT_ALL_80(c) SPRAT_ALL_72(c), SPRAT_8_AT(c, 72)
#define SPRAT_ALL_88(c) SPRAT_ALL_80(c), SPRAT_8_AT(c, 80)
#define SPRAT_ALL_96(c) SPRAT_ALL_88(c), SPRAT_8_AT(c, 88)
#define SPRAT_ALL_108(c) SPRAT_ALL_96(c), SPRAT_8_AT(c, 96), SPRAT_4_AT(c, 104)
#define SPRAT_ALL_128(c) SPRAT_ALL_108(c), SPRAT_4_AT(c, 108), SPRAT_16_AT(c, 112)
#define SPRAT_NAMES_4 "%0,%1,%2,%3"
#define SPRAT_NAMES_8 SPRAT_NAMES_4 ",%4,%5,%6,%7"
#define SPRAT_NAMES_16 SPRAT_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SPRAT_NAMES_24 SPRAT_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SPRAT_NAMES_32 SPRAT_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SPRAT_NAMES_40 SPRAT_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SPRAT_NAMES_48 SPRAT_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SPRAT_NAMES_64 SPRAT_NAMES_48 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SPRAT_NAMES_72 SPRAT_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SPRAT_NAMES_80 SPRAT_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SPRAT_NAMES_88 SPRAT_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SPRAT_NAMES_96 SPRAT_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SPRAT_NAMES_108 SPRAT_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107"
#define SPRAT_NAMES_128 SPRAT_NAMES_108 ",%108,%109,%110,%111,%112,%113,%114,%115,%116,%117" \
  ",%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define SPRAT_WGMMA(name, count, inputs, constraint)                                         \
  asm volatile(name " {" SPRAT_NAMES_##count "}, " inputs ";"                                \
               : SPRAT_ALL_##count(constraint)                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(a[3 + Atom::kSparse]))

// A sparse multiply takes twice the inputs, and is told which lanes have its positions.
#define SPRAT_DENSE_OR_SPARSE(tokens, count, inputs, positions, k, twice_k, types, sum, options) \
  {                                                                                          \
    if constexpr (!Atom::kSparse)                                                            \
      SPRAT_WGMMA("wgmma.mma_async.sync.aligned.m64n" #tokens #k types, count,               \
                  inputs options, sum);                                                      \
    else if (step == 0)                                                                      \
      SPRAT_WGMMA("wgmma.mma_async.sp.sync.aligned.m64n" #tokens #twice_k types, count,      \
                  inputs ", " positions ", 0" options, sum);                                 \
    else if constexpr (is_half(Atom::kInput))                                                \
      SPRAT_WGMMA("wgmma.mma_async.sp.sync.aligned.m64n" #tokens #twice_k types, count,      \
                  inputs ", " positions ", 1" options, sum);                                 \
  }

// accumulators[64 x tokens] += a[64 x inputs] b[inputs x tokens], as step `step` of a chunk. FP8
// sums can also start afresh.
#define SPRAT_DEFINE_MULTIPLY_ADD(tokens, count, ...)                                        \
  template <class Atom>                                                                      \
  SPRAT_DEVICE void multiply_add(Width<tokens>, typename Atom::Accumulator* accumulators,    \
                                 const typename Atom::Operand& a, uint64_t b, int step,      \
                                 bool is_first = false) {                                    \
    constexpr int kA = Atom::kWeight, kB = Atom::kInput;                                     \
    if constexpr (kA == SPRAT_BF16) SPRAT_HALVES(".f32.bf16.bf16", tokens, count, __VA_ARGS__) \
    else if constexpr (kA == SPRAT_FP16) SPRAT_HALVES(".f32.f16.f16", tokens, count, __VA_ARGS__) \
    else if constexpr (kA == SPRAT_INT8) SPRAT_INTEGERS(".s32.s8.s8", tokens, count, __VA_ARGS__) \
    else if constexpr (kA == SPRAT_E4M3 && kB == SPRAT_E4M3)                                 \
      SPRAT_FP8(".f32.e4m3.e4m3", tokens, count, __VA_ARGS__)                                \
    else if constexpr (kA == SPRAT_E4M3) SPRAT_FP8(".f32.e4m3.e5m2", tokens, count, __VA_ARGS__) \
    else if constexpr (kB == SPRAT_E4M3) SPRAT_FP8(".f32.e5m2.e4m3", tokens, count, __VA_ARGS__) \
    else SPRAT_FP8(".f32.e5m2.e5m2", tokens, count, __VA_ARGS__)                             \
  }
#define SPRAT_HALVES(types, ...) \
  SPRAT_DENSE_OR_SPARSE(__VA_ARGS__, k16, k32, types, "+f", ", 1, 1, 1, 0")
#define SPRAT_INTEGERS(types, ...) SPRAT_DENSE_OR_SPARSE(__VA_ARGS__, k32, k64, types, "+r", ", 1")
#define SPRAT_FP8(types, ...)                                                                \
  {                                                                                          \
    if (is_first) SPRAT_DENSE_OR_SPARSE(__VA_ARGS__, k32, k64, types, "=f", ", 0, 1, 1")     \
    else SPRAT_DENSE_OR_SPARSE(__VA_ARGS__, k32, k64, types, "+f", ", 1, 1, 1")              \
  }

SPRAT_DEFINE_MULTIPLY_ADD(8, 4, "{%4,%5,%6,%7}, %8", "%9")
SPRAT_DEFINE_MULTIPLY_ADD(16, 8, "{%8,%9,%10,%11}, %12", "%13")
SPRAT_DEFINE_MULTIPLY_ADD(32, 16, "{%16,%17,%18,%19}, %20", "%21")
SPRAT_DEFINE_MULTIPLY_ADD(48, 24, "{%24,%25,%26,%27}, %28", "%29")
SPRAT_DEFINE_MULTIPLY_ADD(64, 32, "{%32,%33,%34,%35}, %36", "%37")
SPRAT_DEFINE_MULTIPLY_ADD(80, 40, "{%40,%41,%42,%43}, %44", "%45")
SPRAT_DEFINE_MULTIPLY_ADD(96, 48, "{%48,%49,%50,%51}, %52", "%53")
SPRAT_DEFINE_MULTIPLY_ADD(128, 64, "{%64,%65,%66,%67}, %68", "%69")
SPRAT_DEFINE_MULTIPLY_ADD(144, 72, "{%72,%73,%74,%75}, %76", "%77")
SPRAT_DEFINE_MULTIPLY_ADD(160, 80, "{%80,%81,%82,%83}, %84", "%85")
SPRAT_DEFINE_MULTIPLY_ADD(192, 96, "{%96,%97,%98,%99}, %100", "%101")
SPRAT_DEFINE_MULTIPLY_ADD(216, 108, "{%108,%109,%110,%111}, %112", "%113")
SPRAT_DEFINE_MULTIPLY_ADD(256, 128, "{%128,%129,%130,%131}, %132", "%133")

// The same for E4M3, with both operands in shared memory and 128 columns.
SPRAT_DEVICE void multiply_add(float* accumulators, uint64_t a, uint64_t b, bool is_first) {
#define SPRAT_FROM_SHARED(constraint, adds)                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" SPRAT_NAMES_64      \
               "}, %64, %65, " #adds ", 1, 1;" : SPRAT_ALL_64(constraint) : "l"(a), "l"(b))
  if (is_first) SPRAT_FROM_SHARED("=f", 0);
  else SPRAT_FROM_SHARED("+f", 1);
}
// clang-format on

}  // namespace sprat::cuda::sm90a
