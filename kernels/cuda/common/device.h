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

}  // namespace sprat::cuda
