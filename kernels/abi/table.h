// Turns a C++ class whose static functions throw into the C table.
#pragma once

#include <stdexcept>
#include <string>

#include "abi/sprat.h"

namespace sprat {

inline void require(bool condition, const char* cause) {
  if (!condition) throw std::runtime_error(cause);
}

constexpr const char* kNoSuchPlan = "it has no plan of that number";

template <class Call>
SpratError guarded(Call&& call) noexcept {
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string cause;
    cause = error.what();
    return cause.c_str();
  }
}

template <class Backend>
constexpr SpratBackend table_of(const char* architectures) {
  return {
      SPRAT_ABI_VERSION,
      Backend::kDeviceType,
      architectures,
      Backend::kLayout,
      [](int32_t device, const char** kernel) {
        return guarded([&] {
          thread_local std::string text;
          text = Backend::probe(device);
          *kernel = text.c_str();
        });
      },
      [](const SpratActivations* activations, const SpratContext* where) {
        return guarded([&] { Backend::quantize_activations(*activations, *where); });
      },
      [](const SpratSparseActivations* job, const SpratContext* where) {
        return guarded([&] { Backend::sparsify_activations(*job, *where); });
      },
      [](const SpratWeight* weight, int32_t element, int32_t device) {
        return guarded([&] { Backend::check_support(*weight, element, device); });
      },
      [](const SpratWeight* weight) { return Backend::packed_bytes(*weight); },
      [](const SpratWeight* weight, const SpratStored* from, void* to, const SpratContext* where) {
        return guarded([&] { Backend::pack(*weight, *from, to, *where); });
      },
      [](const SpratWeight* weight, const void* from, const SpratStored* to,
         const SpratContext* where) {
        return guarded([&] { Backend::unpack(*weight, from, *to, *where); });
      },
      [](const SpratWeight* weight, const void* from, const SpratSlab* slab,
         const SpratContext* where) {
        return guarded([&] { Backend::dequantize(*weight, from, *slab, *where); });
      },
      [](const SpratProblem* problem, const SpratContext* where, int64_t* bytes) {
        return guarded([&] { *bytes = Backend::workspace_bytes(*problem, *where); });
      },
      [](const SpratProblem* problem, void* workspace, const SpratContext* where) {
        return guarded([&] { Backend::gemm(*problem, workspace, *where); });
      },
      [](const SpratProblem* problem) { return Backend::tile_rows(*problem); },
      [](const SpratRouteJob* job, const SpratContext* where) {
        return guarded([&] { Backend::route(*job, *where); });
      },
      [](const SpratCombineJob* job, const SpratContext* where) {
        return guarded([&] { Backend::combine(*job, *where); });
      },
      [](const SpratWeight* weight, const void* from, const SpratLookUp* job,
         const SpratContext* where) {
        return guarded([&] { Backend::look_up(*weight, from, *job, *where); });
      },
  };
}

}  // namespace sprat

#define SPRAT_EXPORT_BACKEND(Backend)                                                     \
  extern "C" __attribute__((visibility("default"))) const SpratBackend* sprat_backend() { \
    static const SpratBackend table = sprat::table_of<Backend>(SPRAT_ARCHITECTURES);      \
    return &table;                                                                        \
  }
