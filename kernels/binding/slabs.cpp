// Products by torch's own GEMM, with a weight that is dequantized one slab at a time. In Python,
// this loop would make the host the limit of a training step.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/text.h"

// Weak, because a CPU build of torch lacks it.
extern "C" __attribute__((
    weak, visibility("default"))) decltype(aoti_torch_cpu_addmm_out) aoti_torch_cuda_addmm_out;

namespace sprat {
namespace {

constexpr int kSlabStep = 128;  // Slabs start at multiples of this.

Tensor view_of(const Tensor& tensor, const Fields& sizes, const Fields& strides, int64_t offset) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), offset, &handle));
  return Tensor(handle);
}

// result = a b, plus any addend.
void multiply_add(const Tensor& result, const Tensor& a, const Tensor& b, const Tensor* addend) {
  const auto addmm = result.is_cuda() ? aoti_torch_cuda_addmm_out : aoti_torch_cpu_addmm_out;
  TORCH_ERROR_CODE_CHECK(
      addmm(result.get(), (addend ? *addend : result).get(), a.get(), b.get(), !!addend, 1));
}

// x W, or x W^T + bias, in slabs of `height` channels by `width` inputs.
Tensor multiply_in_slabs(Tensor x, Tensor packed, MaybeTensor bias, Text name, Fields fields,
                         int64_t height, int64_t width, bool is_transposed) {
  const SpratBackend& backend = loaded_backend(name);
  const SpratWeight weight = weight_from(fields);
  const int64_t n = weight.n, k = weight.k;
  const int64_t terms = is_transposed ? k : n, outputs = is_transposed ? n : k;
  check(x.dim() > 0 && x.sizes().back() == terms, "the input's last dimension must be ", terms);
  const auto cuts = [](int64_t run, int64_t size) {
    return run == size || (run > 0 && run < size && run % kSlabStep == 0);
  };
  check(weight.experts == 1 && cuts(height, n) && cuts(width, k),
        "slabs must be of one weight, and start at multiples of ", kSlabStep);
  check(!bias || (is_transposed && width == k && bias->dim() == 1 && bias->size(0) == n &&
                  on_same_device(*bias, x)),
        "a bias must be a vector of the outputs, whose slabs are whole channels");
  const DeviceScope scope(packed, backend);
  const void* from = checked_packed(packed, backend, weight, x);
  const int32_t element = float_element(x, "the input"), dtype = dtype_of(element);
  const int64_t m = x.numel() / terms, stride = make_rows(x);
  Tensor y = allocate_beside(x, sizes_ending_in(x, outputs), dtype);
  if (m == 0) return y;

  const Tensor room = allocate_beside(x, {height * width}, dtype);
  for (int64_t input = 0; input < k; input += width) {
    for (int64_t channel = 0; channel < n; channel += height) {
      const int64_t channels = at_most(height, n - channel), inputs = at_most(width, k - input);
      const SpratSlab slab{channel, input, channels, inputs, room.data_ptr(), element, false};
      check_backend(backend.dequantize(&weight, from, &slab, scope.context()));
      const Tensor weights = is_transposed ? view_of(room, {inputs, channels}, {1, inputs}, 0)
                                           : view_of(room, {channels, inputs}, {inputs, 1}, 0);
      const int64_t first_term = is_transposed ? input : channel;
      const Tensor tokens = view_of(x, {m, weights.size(0)}, {stride, 1}, first_term);
      Tensor sums = view_of(y, {m, weights.size(1)}, {outputs, 1}, is_transposed ? channel : input);
      if (!bias) {
        multiply_add(sums, tokens, weights, first_term > 0 ? &sums : nullptr);
        continue;
      }
      // Into a strided result, cuBLAS would round before it added the bias.
      const Tensor whole = channels == n ? sums : allocate_beside(x, {m, channels}, dtype);
      const Tensor its_bias = torch::stable::narrow(*bias, 0, channel, channels);
      multiply_add(whole, tokens, weights, &its_bias);
      if (channels < n) torch::stable::copy_(sums, whole);
    }
  }
  return y;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("multiply_in_slabs", TORCH_BOX(&multiply_in_slabs));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sprat, library) {
  library.def(
      "multiply_in_slabs(Tensor x, Tensor packed, Tensor? bias, str backend, int[] spec, "
      "int height, int width, bool is_transposed) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sprat, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(sprat, CUDA, library) { implement(library); }

}  // namespace sprat
