// Operators between the portable form and a back end's own.
#include <torch/csrc/stable/library.h>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/text.h"
#include "numeric/stored.h"

namespace sprat {
namespace {

// The parts that the format has, in the order of SpratStored.
SpratStored stored_from(const SpratWeight& weight, const std::vector<Tensor>& parts) {
  const int64_t groups = weight.n * group_count(weight, weight.k);
  auto part = parts.begin();
  const auto next = [&](int64_t bytes, const char* name) -> void* {
    if (bytes == 0) return nullptr;
    check(part != parts.end(), name, " are missing");
    return checked_bytes(*part++, bytes, parts[0], name);
  };
  return {next(weight.n * stored_row_bytes(weight), "the codes"),
          next(groups * bits_of(weight.scale_element) / 8, "the scales"),
          next(groups * weight.zero_point, "the zero points"),
          next(has_channel_scales(weight) * weight.n * sizeof(float), "the channel scales"),
          next(weight.n * position_row_bytes(weight), "the positions")};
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

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("unpack", TORCH_BOX(&unpack));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def("pack(Tensor[] parts, str backend, int[] spec) -> Tensor");
  library.def("unpack(Tensor packed, Tensor(a!)[] parts, str backend, int[] spec) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { implement(library); }

}  // namespace sprat
