// Operators that load a back end and ask it questions. python/sprat/runtime calls them.
#include <torch/csrc/stable/library.h>

#include "binding/registry.h"
#include "binding/tensors.h"
#include "binding/text.h"

namespace sprat {
namespace {

std::string text_of(SpratError error) { return error ? error : ""; }

std::string load(Text name, Text path) { return load_backend(name, path); }

std::string layout(Text name) { return loaded_backend(name).layout; }

std::string architectures(Text name) { return loaded_backend(name).architectures; }

std::tuple<bool, std::string> probe(Text name, int64_t device) {
  const char* kernel = nullptr;
  const SpratError error = loaded_backend(name).probe(device, &kernel);
  return {!error, error ? error : kernel};
}

std::string refusal(Text name, Fields fields, int64_t element, int64_t device) {
  const SpratWeight weight = weight_from(fields);
  return text_of(loaded_backend(name).supports(&weight, element, device));
}

int64_t packed_bytes(Text name, Fields fields) {
  const SpratWeight weight = weight_from(fields);
  return loaded_backend(name).packed_bytes(&weight);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def("load(str backend, str path) -> str");
  library.def("layout(str backend) -> str");
  library.def("architectures(str backend) -> str");
  library.def("probe(str backend, int device) -> (bool, str)");
  library.def("refusal(str backend, int[] spec, int element, int device) -> str");
  library.def("packed_bytes(str backend, int[] spec) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CompositeExplicitAutograd, library) {
  library.impl("load", TORCH_BOX(&load));
  library.impl("layout", TORCH_BOX(&layout));
  library.impl("architectures", TORCH_BOX(&architectures));
  library.impl("probe", TORCH_BOX(&probe));
  library.impl("refusal", TORCH_BOX(&refusal));
  library.impl("packed_bytes", TORCH_BOX(&packed_bytes));
}

}  // namespace sprat
