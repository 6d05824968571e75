// The torch operators. python/sprat/runtime is their only caller.
#include <torch/csrc/stable/library.h>

#include "binding/registry.h"
#include "binding/tensors.h"
#include "numeric/stored.h"

namespace sprat {
namespace {

using Fields = std::vector<int64_t>;
using MaybeTensor = std::optional<Tensor>;

std::string text_of(SpratError error) { return error ? error : ""; }

std::string load(std::string name, std::string path) { return load_backend(name, path); }

std::string layout(std::string name) { return loaded_backend(name).layout; }

std::tuple<bool, std::string> probe(std::string name, int64_t device) {
  const char* kernel = nullptr;
  const SpratError error = loaded_backend(name).probe(device, &kernel);
  return {!error, error ? error : kernel};
}

std::string refusal(std::string name, Fields fields, int64_t element, int64_t device) {
  const SpratWeight weight = weight_from(fields);
  return text_of(loaded_backend(name).supports(&weight, element, device));
}

void* checked_bytes(const Tensor& tensor, int64_t bytes, const Tensor& neighbour,
                    const char* name) {
  check(on_same_device(tensor, neighbour), name, " and the input are on different devices");
  check(tensor.is_contiguous() && tensor.numel() * int64_t(tensor.element_size()) == bytes, name,
        " must be ", bytes, " contiguous bytes");
  return tensor.data_ptr();
}

void* checked_packed(const Tensor& packed, const SpratBackend& backend, const SpratWeight& weight,
                     const Tensor& neighbour) {
  void* data = checked_bytes(packed, backend.packed_bytes(&weight), neighbour, "the weight");
  check(reinterpret_cast<uintptr_t>(data) % 16 == 0, "the weight must be 16-byte aligned");
  return data;
}

SpratStored stored_from(const SpratWeight& weight, const Tensor& codes, const Tensor& scales,
                        const MaybeTensor& zeros) {
  const int64_t groups = weight.n * group_count(weight, weight.k);
  check(zeros.has_value() == bool(weight.zero_point), "the zero points do not match the format");
  return {checked_bytes(codes, weight.n * stored_row_bytes(weight), codes, "the codes"),
          checked_bytes(scales, 2 * groups, codes, "the scales"),
          zeros ? checked_bytes(*zeros, groups, codes, "the zero points") : nullptr};
}

Tensor pack(Tensor codes, Tensor scales, MaybeTensor zeros, std::string name, Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const SpratStored stored = stored_from(weight, codes, scales, zeros);
  const DeviceScope scope(codes, backend);
  Tensor packed = allocate_beside(codes, {backend.packed_bytes(&weight)}, aoti_torch_dtype_uint8());
  check_backend(backend.pack(&weight, &stored, packed.data_ptr(), scope.context()));
  return packed;
}

void unpack(Tensor packed, Tensor codes, Tensor scales, MaybeTensor zeros, std::string name,
            Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const SpratStored stored = stored_from(weight, codes, scales, zeros);
  const DeviceScope scope(packed, backend);
  check_backend(backend.unpack(&weight, checked_packed(packed, backend, weight, codes), &stored,
                               scope.context()));
}

Tensor linear(Tensor x, Tensor packed, MaybeTensor bias, std::string name, Fields fields) {
  const SpratBackend& backend = loaded_backend(name);
  SpratProblem problem{};
  const SpratWeight& weight = problem.weight = weight_from(fields);
  check(x.dim() > 0 && x.sizes().back() == weight.k, "the input's last dimension must be ",
        weight.k, ", not ", x.dim() > 0 ? x.sizes().back() : 0);
  const DeviceScope scope(packed, backend);
  problem.packed = checked_packed(packed, backend, weight, x);
  problem.element = float_element(x, "the input");
  check_backend(backend.supports(&weight, problem.element, scope.context()->device));
  if (bias) {
    if (!bias->is_contiguous()) bias = torch::stable::contiguous(*bias);
    problem.epilogue = {checked_bytes(*bias, weight.n * bias->element_size(), x, "the bias"),
                        float_element(*bias, "the bias")};
  }

  Fields sizes(x.sizes().begin(), x.sizes().end());
  sizes.back() = weight.n;
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
  Tensor y = allocate_beside(x, sizes, dtype);
  problem.m = x.numel() / weight.k;
  if (problem.m == 0) return y;

  const std::optional<int64_t> stride = row_stride(x);
  if (!stride) x = torch::stable::contiguous(x);
  problem.x = x.data_ptr();
  problem.x_stride = stride.value_or(weight.k);
  problem.y = y.data_ptr();

  // Torch's allocator is ordered by stream and known to CUDA graphs, so no two calls share this.
  int64_t bytes = 0;
  check_backend(backend.workspace_bytes(&problem, scope.context(), &bytes));
  MaybeTensor workspace;
  if (bytes) workspace = allocate_beside(x, {bytes}, aoti_torch_dtype_uint8());
  check_backend(backend.run(&problem, bytes ? workspace->data_ptr() : nullptr, scope.context()));
  return y;
}

void implement_tensor_operators(torch::stable::detail::StableLibrary& library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("unpack", TORCH_BOX(&unpack));
  library.impl("linear", TORCH_BOX(&linear));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def("load(str backend, str path) -> str");
  library.def("layout(str backend) -> str");
  library.def("probe(str backend, int device) -> (bool, str)");
  library.def("refusal(str backend, int[] spec, int element, int device) -> str");
  library.def(
      "pack(Tensor codes, Tensor scales, Tensor? zeros, str backend, int[] spec) -> Tensor");
  library.def(
      "unpack(Tensor packed, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zeros, str backend, "
      "int[] spec) -> ()");
  library.def("linear(Tensor x, Tensor packed, Tensor? bias, str backend, int[] spec) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CompositeExplicitAutograd, library) {
  library.impl("load", TORCH_BOX(&load));
  library.impl("layout", TORCH_BOX(&layout));
  library.impl("probe", TORCH_BOX(&probe));
  library.impl("refusal", TORCH_BOX(&refusal));
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { implement_tensor_operators(library); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { implement_tensor_operators(library); }

}  // namespace sprat
