// Operators between the portable form and a back end's own, and from that to floats.
#include <torch/csrc/stable/library.h>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/text.h"
#include "numeric/stored.h"

namespace sprat {
namespace {

// The parts that the format has, in the order of SpratStored.
SpratStored stored_from(const SpratWeight& weight, const std::vector<Tensor>& parts) {
  const StoredBytes sizes(weight);
  auto part = parts.begin();
  const auto next = [&](int64_t bytes, const char* name) -> void* {
    if (bytes == 0) return nullptr;
    check(part != parts.end(), name, " are missing");
    return checked_bytes(*part++, weight.experts * bytes, parts[0], name);
  };
  return {next(sizes.codes, "the codes"), next(sizes.scales, "the scales"),
          next(sizes.zeros, "the zero points"), next(sizes.channel_scales, "the channel scales"),
          next(sizes.positions, "the positions")};
}

Tensor pack(std::vector<Tensor> parts, Text name, Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const SpratStored stored = stored_from(weight, parts);
  const DeviceScope scope(parts[0], backend);
  Tensor packed =
      allocate_beside(parts[0], {backend.packed_bytes(&weight)}, aoti_torch_dtype_uint8());
  check_backend(backend.pack(&weight, &stored, packed.data_ptr(), scope.context()));
  return packed;
}

void unpack(Tensor packed, std::vector<Tensor> parts, Text name, Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const SpratStored stored = stored_from(weight, parts);
  const DeviceScope scope(packed, backend);
  check_backend(backend.unpack(&weight, checked_packed(packed, backend, weight, parts[0]), &stored,
                               scope.context()));
}

// Fills `values`, which is [experts, n, k].
void dequantize(Tensor packed, Tensor values, Text name, Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const DeviceScope scope(packed, backend);
  void* to = checked_bytes(values, weight.experts * weight.n * weight.k * values.element_size(),
                           packed, "the values");
  check(reinterpret_cast<uintptr_t>(to) % 16 == 0, "the values must be 16-byte aligned");
  const SpratSlab slab{0, 0, weight.n, weight.k, to, float_element(values, "the values"), true};
  check_backend(backend.dequantize(&weight, checked_packed(packed, backend, weight, packed), &slab,
                                   scope.context()));
}

// From [count] int64 ids to [count, k].
Tensor look_up(Tensor ids, Tensor packed, Text name, Fields fields, int64_t element) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  check(element == SPRAT_FP32 || is_half(element), "weights are dequantized only to floats");
  check(ids.scalar_type() == ScalarType::Long, "the ids must be int64");
  const DeviceScope scope(packed, backend);
  const void* from = checked_packed(packed, backend, weight, ids);
  Tensor rows = allocate_beside(packed, {ids.numel(), weight.k}, dtype_of(element));
  const SpratLookUp job{static_cast<int64_t*>(checked_bytes(ids, 8 * ids.numel(), ids, "the ids")),
                        ids.numel(), rows.data_ptr(), int32_t(element)};
  if (job.count > 0) check_backend(backend.look_up(&weight, from, &job, scope.context()));
  return rows;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("unpack", TORCH_BOX(&unpack));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("look_up", TORCH_BOX(&look_up));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def("pack(Tensor[] parts, str backend, int[] spec) -> Tensor");
  library.def("unpack(Tensor packed, Tensor(a!)[] parts, str backend, int[] spec) -> ()");
  library.def("dequantize(Tensor packed, Tensor(a!) values, str backend, int[] spec) -> ()");
  library.def("look_up(Tensor ids, Tensor packed, str backend, int[] spec, int element) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { implement(library); }

}  // namespace sprat
