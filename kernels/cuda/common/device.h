// Facts about a GPU, and about the context that a call runs in.
#pragma once

#include <string>
#include <tuple>

#include "abi/sprat.h"

namespace sprat::cuda {

struct Device {
  int capability;  // 90 for 9.0.
  int multiprocessors;
  int shared_bytes;  // Of one multiprocessor.
};

inline std::string capability_name(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

// Of the whole device. Cached, and does not start a context on it.
const Device& device_facts(int device);

// Makes a context of the device current. One that is already, such as a green one, stays so.
void enter_device(int device);

// Never reused within a process.
uint64_t current_context_id();

// The part of a GPU that a stream's kernels run on: all of it, or a green context's.
struct Partition {
  Device device;  // With only the partition's multiprocessors.
  uint64_t context_id;
  void* green_context;

  auto key() const { return std::tuple(context_id, green_context, device.multiprocessors); }
};

// Enters the device too.
Partition partition_of(const SpratContext& context);

// The architecture that this library's code for the device was written for: 80 for compute_80 PTX,
// even on a newer GPU. Throws if the library holds nothing that the device can run.
int code_architecture(int device);

// For an add-on. Throws unless the device's capability has this major version.
void require_family(int device, int major);

}  // namespace sprat::cuda
