// The `cpu` back end: its table, and the choice of instruction set.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "abi/table.h"
#include "cpu/layout.h"
#include "cpu/paths.h"

namespace sprat::cpu {
namespace {

struct Path {
  std::string name;
  bool available;
  Gemm* gemm;
};

#ifdef __x86_64__
// Linux saves AMX's registers only for a process that has asked. Older headers lack the names.
bool may_use_tile_registers() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// The fastest path that this processor has, unless SPRAT_CPU_ISA names one.
Path choose_path() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  const Path paths[] = {
#ifdef __x86_64__
      {"amx", bf16 && __builtin_cpu_supports("amx-bf16") && may_use_tile_registers(), gemm_amx},
      {"avx512_bf16", bf16, gemm_avx512_bf16},
      {"avx512", avx512, gemm_avx512},
      {"avx2", avx2, gemm_avx2},
#endif
      {"portable", true, gemm_portable},
  };
  const char* variable = std::getenv("SPRAT_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string available;
  for (const Path& path : paths) {
    if (!path.available) continue;
    if (wanted.empty() || wanted == path.name) return path;
    available += (available.empty() ? "" : ", ") + path.name;
  }
  throw std::runtime_error("SPRAT_CPU_ISA is " + wanted + ", but this processor has " + available);
}

const Path& chosen_path() {
  static const Path path = choose_path();
  return path;
}

struct Backend {
  static constexpr int kDeviceType = SPRAT_CPU;
  static constexpr const char* kLayout = "strips64";

  static std::string probe(int) { return chosen_path().name; }

  static void check_support(const SpratWeight& weight, int, int) {
    require(is_w4a16(weight), "it has no kernel for this format");
  }

  static int64_t packed_bytes(const SpratWeight& weight) { return Layout(weight).bytes(); }
  static constexpr auto pack = cpu::pack;
  static constexpr auto unpack = cpu::unpack;

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext&) {
    return staging_bytes(problem);
  }

  static void run(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    chosen_path().gemm(problem, workspace, context);
  }
};

}  // namespace
}  // namespace sprat::cpu

SPRAT_EXPORT_BACKEND(sprat::cpu::Backend)
