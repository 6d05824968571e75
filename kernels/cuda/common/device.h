// What the planners share: facts about a GPU, and how times combine.
#pragma once

#include <cmath>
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

// The time of two activities that overlap, but not perfectly: the fourth root of their fourth
// powers.
inline double overlapped(double first, double second) {
  first *= first, second *= second;
  return std::sqrt(std::sqrt(first * first + second * second));
}

constexpr int kMaxDevices = 64;

// Cached. Does not start a context on the device.
const Device& device_facts(int device);

// The architecture that this library's code for the device was written for: 80 for compute_80 PTX,
// even on a newer GPU. Throws if the library holds nothing that the device can run.
int code_architecture(int device);

// For an add-on. Throws unless the device has exactly this capability.
void require_capability(int device, int capability);

}  // namespace sprat::cuda
