// The block Hadamard rotation of inputs, by butterflies in the order of formats/rotation.py.
#pragma once

#include "numeric/floats.h"

namespace sprat::cpu {

template <int Width>
SPRAT_INLINE void rotate_block(float* values, const int8_t* signs) {
  for (int at = 0; at < Width; ++at) values[at] *= signs[at] * (Width == 64 ? 0.125f : 0.25f);
  // Every round is alike this way, and so is vectorised.
  for (int round = 1; round < Width; round *= 2) {
    float next[Width];
    for (int at = 0; at < Width / 2; ++at) {
      next[at] = values[2 * at] + values[2 * at + 1];
      next[Width / 2 + at] = values[2 * at] - values[2 * at + 1];
    }
    __builtin_memcpy(values, next, sizeof next);
  }
}

// The whole blocks among these values, which are then rounded to `element`.
SPRAT_INLINE void rotate(float* values, int64_t count, SpratRotation rotation, int element) {
  if (!rotation.signs) return;
  count -= count % rotation.width;
  for (int64_t first = 0; first < count; first += rotation.width) {
    if (rotation.width == 64) {
      rotate_block<64>(values + first, rotation.signs);
    } else {
      rotate_block<16>(values + first, rotation.signs);
    }
  }
  if (element == SPRAT_FP32) return;
  for (int64_t at = 0; at < count; ++at) {
    values[at] = half_to_float(float_to_half(values[at], element), element);
  }
}

}  // namespace sprat::cpu
