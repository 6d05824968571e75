// How the one-byte scales of MX and NVFP4 are packed. A lane has only eight or four weights under
// each, so they are kept in the form that is quickest to turn into a pair of 16-bit floats.
//
// A record is for a chunk. In it a pair of channels has a word for every two groups: the even
// channel's two bytes, then the odd one's, all rotated so that the first group's lie as bf16 wants.
#pragma once

#include "numeric/floats.h"
#include "numeric/microscaling.h"

namespace sprat::cuda {

template <int Scale>
struct ScaleWords;

// A byte is the exponent of its scale over the channel's largest, which the epilogue applies. So
// the whole range of E8M0 works, in fp16 too.
template <>
struct ScaleWords<SPRAT_E8M0> {
  static constexpr int kGroup = kMxBlock, kRotation = 7;
  static constexpr uint32_t kLargest = 254;

  SPRAT_INLINE static uint8_t pack(uint32_t byte, uint32_t top) { return kLargest - top + byte; }
  SPRAT_INLINE static uint8_t unpack(uint32_t byte, uint32_t top) { return top - kLargest + byte; }
};

// A byte is bits 7 to 14 of its scale times 2^kLift as fp16, where none is subnormal.
template <>
struct ScaleWords<SPRAT_E4M3> {
  static constexpr int kGroup = 16, kRotation = 4, kLift = 7;

  SPRAT_INLINE static uint8_t pack(uint32_t byte, uint32_t) {
    return float_to_fp16(narrow_to_float<float>(byte << 24, fields_of(SPRAT_E4M3)) *
                         (1 << kLift)) >>
           7;
  }
  SPRAT_INLINE static uint8_t unpack(uint32_t byte, uint32_t) {
    return float_to_narrow(fp16_to_float(byte << 7) / (1 << kLift), fields_of(SPRAT_E4M3));
  }
};

}  // namespace sprat::cuda
