// Checks on the arguments that a back end is given.
#pragma once

#include "binding/tensors.h"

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

}  // namespace sprat
