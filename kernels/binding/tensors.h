// Translation from torch's tensors, streams and thread pool to the C contract.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <optional>
#include <sstream>
#include <vector>

#include "abi/sprat.h"

// Weak, because a CPU build of torch lacks it. ROCm builds use the same name.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device, void** stream);

namespace sprat {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Fields = std::vector<int64_t>;

template <class... Words>
void check(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  ((message << "sprat: ") << ... << words);
  throw std::runtime_error(message.str());
}

inline void check_backend(SpratError error) { check(!error, error); }

inline SpratWeight weight_from(const std::vector<int64_t>& fields) {
  SpratWeight weight;
  check(fields.size() * sizeof(int64_t) == sizeof weight,
        "the Python package and libsprat are of different versions");
  std::memcpy(&weight, fields.data(), sizeof weight);
  return weight;
}

inline SpratElement float_element(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return SPRAT_BF16;
  if (type == ScalarType::Half) return SPRAT_FP16;
  check(type == ScalarType::Float, name, " must be float16, bfloat16 or float32");
  return SPRAT_FP32;
}

// The type of the tensors that hold an element. Both integers take a byte.
inline int32_t dtype_of(int64_t element) {
  switch (element) {
    case SPRAT_FP32:
      return aoti_torch_dtype_float32();
    case SPRAT_FP16:
      return aoti_torch_dtype_float16();
    case SPRAT_BF16:
      return aoti_torch_dtype_bfloat16();
    case SPRAT_E4M3:
      return aoti_torch_dtype_float8_e4m3fn();
    case SPRAT_E5M2:
      return aoti_torch_dtype_float8_e5m2();
  }
  check(element == SPRAT_INT4 || element == SPRAT_INT8, "no tensor holds element ", element);
  return aoti_torch_dtype_int8();
}

inline bool holds(const Tensor& tensor, int64_t element) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype == dtype_of(element);
}

inline bool on_same_device(const Tensor& a, const Tensor& b) {
  return a.is_cuda() == b.is_cuda() && a.get_device_index() == b.get_device_index();
}

inline Fields sizes_ending_in(const Tensor& x, int64_t last) {
  Fields sizes(x.sizes().begin(), x.sizes().end());
  sizes.at(x.dim() - 1) = last;
  return sizes;
}

// Straight from the allocator: a trip through the dispatcher would cost a microsecond.
inline Tensor allocate_beside(const Tensor& neighbour, const std::vector<int64_t>& sizes,
                              int32_t dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(sizes[axis], 1);
  }
  const bool on_gpu = neighbour.is_cuda();
  const int32_t type = on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle;
  const AOTITorchError error =
      aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, type,
                               neighbour.get_device_index(), &handle);
  // runtime/native.py knows this error by its first words.
  check(error == AOTI_TORCH_SUCCESS, "out of memory. A tensor of ", strides[0] * sizes[0],
        " elements does not fit on the ", on_gpu ? "GPU" : "CPU");
  return Tensor(handle);
}

// The distance between the rows of `x` seen as a matrix, if it can be seen as one.
inline std::optional<int64_t> row_stride(const Tensor& x) {
  const auto sizes = x.sizes(), strides = x.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  int64_t rows = 1, stride = sizes.back();
  for (int64_t axis = x.dim() - 2; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (rows == 1) stride = strides[axis];
    if (strides[axis] != rows * stride) return std::nullopt;
    rows *= sizes[axis];
  }
  return stride;
}

// The same, replacing `x` by a contiguous copy if it cannot.
inline int64_t make_rows(Tensor& x) {
  if (const std::optional<int64_t> stride = row_stride(x)) return *stride;
  x = torch::stable::contiguous(x);
  return x.sizes().back();
}

// Makes a tensor's device current for as long as it lives.
class DeviceScope {
 public:
  DeviceScope(const Tensor& tensor, const SpratBackend& backend) {
    check(tensor.is_cuda() == (backend.device_type == SPRAT_GPU),
          "the weight was packed for another kind of device; move layers with .to()");
    if (!tensor.is_cuda()) return;
    context_.device = tensor.get_device_index();
    guard_.emplace(context_.device);
    check(aoti_torch_get_current_cuda_stream != nullptr, "this build of torch has no GPU support");
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(context_.device, &context_.stream));
  }

  const SpratContext* context() const { return &context_; }

 private:
  static void parallel_for(int64_t count, int64_t grain, SpratRangeTask task, void* closure) {
    torch::stable::parallel_for(0, count, grain,
                                [&](int64_t begin, int64_t end) { task(begin, end, closure); });
  }

  SpratContext context_{0, nullptr, parallel_for};
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace sprat
