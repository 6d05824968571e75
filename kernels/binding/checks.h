// Checks on the arguments that a back end is given.
#pragma once

#include "binding/tensors.h"
#include "numeric/stored.h"

namespace sprat {

inline void* checked_bytes(const Tensor& tensor, int64_t bytes, const Tensor& neighbour,
                           const char* name) {
  check(on_same_device(tensor, neighbour), name, " and the input are on different devices");
  check(tensor.is_contiguous() && tensor.numel() * int64_t(tensor.element_size()) == bytes, name,
        " must be ", bytes, " contiguous bytes");
  return tensor.data_ptr();
}

inline void* checked_packed(const Tensor& packed, const SpratBackend& backend,
                            const SpratWeight& weight, const Tensor& neighbour) {
  void* data = checked_bytes(packed, backend.packed_bytes(&weight), neighbour, "the weight");
  check(reinterpret_cast<uintptr_t>(data) % 16 == 0, "the weight must be 16-byte aligned");
  return data;
}

// From no floats, or those of SpratGate.
inline SpratGate gate_from(const std::vector<double>& gate) {
  if (gate.empty()) return {};
  check(gate.size() == 4, "a gate has four numbers");
  return {true, float(gate[0]), float(gate[1]), float(gate[2]), float(gate[3])};
}

// Experts each have the same signs. They may be replaced by an aligned copy.
inline SpratRotation rotation_from(MaybeTensor& signs, const Tensor& x, const SpratWeight& weight) {
  if (!signs) return {};
  check(weight.activation.element && !has_fp8_block_activations(weight),
        "inputs are rotated only while they are quantized by token, or to MX or NVFP4");
  const int32_t width = signs->numel() / weight.experts;
  check(holds(*signs, SPRAT_INT8) && (width == 16 || width == 64),
        "a rotation is 16 or 64 int8 signs");
  if (reinterpret_cast<uintptr_t>(signs->data_ptr()) % 8) signs = torch::stable::clone(*signs);
  return {static_cast<int8_t*>(checked_bytes(*signs, weight.experts * width, x, "the signs")),
          width};
}

}  // namespace sprat
