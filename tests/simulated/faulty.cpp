// The `cpu` back end, whose path is CPU_LIBRARY, with the fault that FAULT names.
#include <dlfcn.h>

#include <string_view>

#include "abi/sprat.h"

namespace {

constexpr std::string_view kFault = FAULT;

const SpratBackend& sound() {
  static void* const library = dlopen(CPU_LIBRARY, RTLD_NOW);
  return *reinterpret_cast<decltype(&sprat_backend)>(dlsym(library, "sprat_backend"))();
}

SpratError gemm(const SpratProblem* problem, void* workspace, const SpratContext* context) {
  if (kFault == "error") return "no kernel image";
  const SpratError error = sound().gemm(problem, workspace, context);
  uint16_t& last = static_cast<uint16_t*>(problem->y)[problem->m * problem->weight.n - 1];
  if (kFault == "last output" && problem->m > 128 && problem->element == SPRAT_BF16) last += 0x100;
  if (kFault == "nan") last = 0x7fff;
  return error;
}

SpratError unpack(const SpratWeight* weight, const void* from, const SpratStored* to,
                  const SpratContext* context) {
  const SpratError error = sound().unpack(weight, from, to, context);
  if (kFault == "unpacking") ++*static_cast<uint8_t*>(to->scales);
  return error;
}

}  // namespace

const SpratBackend* sprat_backend() {
  static SpratBackend table = sound();
  table.layout = "its own", table.gemm = gemm, table.unpack = unpack;
  table.supports = [](const SpratWeight* weight, int32_t element, int32_t) -> SpratError {
    if (weight->experts > 1) return "it runs dense layers alone";
    return weight->activation.group_scale.element && element != SPRAT_FP32 ? nullptr
                                                                           : "it runs MX alone";
  };
  return &table;
}
