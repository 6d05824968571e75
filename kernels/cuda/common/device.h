// Facts about a GPU, as the planners need them.
#pragma once

#include <string>

namespace sprat::cuda {

struct Device {
  int capability;  // 90 for 9.0.
  int multiprocessors;
  int shared_bytes;  // Of one multiprocessor.
};

inline std::string capability_name(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

constexpr int kMaxDevices = 64;

// Cached. Does not start a context on the device.
const Device& device_facts(int device);

}  // namespace sprat::cuda
