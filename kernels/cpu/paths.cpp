#include "cpu/paths.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace sprat::cpu {

#ifdef __x86_64__

// Linux saves AMX's registers only for a process that has asked. Older headers lack the names.
static bool may_use_tile_registers() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<Path> paths() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  const bool amx = bf16 && __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8");
  return {
      {"amx", amx && may_use_tile_registers(), kAvx512Floats, kAmxBf16, kAmxIntegers},
      {"avx512_bf16", bf16, kAvx512Floats, kAvx512Bf16, kAvx512VnniIntegers},
      {"avx512_vnni", vnni, kAvx512Floats, kAvx512Floats, kAvx512VnniIntegers},
      {"avx512", avx512, kAvx512Floats, kAvx512Floats, kAvx2Integers},
      {"avx_vnni", avx2 && __builtin_cpu_supports("avxvnni"), kAvx2Floats, kAvx2Floats,
       kAvxVnniIntegers},
      {"avx2", avx2, kAvx2Floats, kAvx2Floats, kAvx2Integers},
      {"portable", true, kPortableFloats, kPortableFloats, kPortableIntegers},
  };
}

#elif defined(__aarch64__)

std::vector<Path> paths() {
  // Linux's bits for them. Older headers lack the names.
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1;
  const bool i8mm = dot && getauxval(AT_HWCAP2) >> 13 & 1;
  const bool bf16 = i8mm && getauxval(AT_HWCAP2) >> 14 & 1;
  return {
      {"neon_bf16", bf16, kNeonFloats, kNeonBf16, kNeonI8mmIntegers},
      {"neon_i8mm", i8mm, kNeonFloats, kNeonFloats, kNeonI8mmIntegers},
      {"neon_dot", dot, kNeonFloats, kNeonFloats, kNeonDotIntegers},
      {"neon", true, kNeonFloats, kNeonFloats, kNeonIntegers},
      // Generic vectors compile to NEON here, so they get no code of their own.
      {"portable", true, kNeonFloats, kNeonFloats, kNeonIntegers},
  };
}

#else

std::vector<Path> paths() {
  return {{"portable", true, kPortableFloats, kPortableFloats, kPortableIntegers}};
}

#endif

}  // namespace sprat::cpu
