// bitsandbytes' four-bit elements, whose codes are indices. python/sprat/formats/value_tables.py
// has the same numbers.
#pragma once

#include "numeric/elements.h"

namespace sprat {

constexpr int kTableValues = 16;

SPRAT_INLINE const float* value_table(int element) {
  static constexpr float kTables[2][kTableValues] = {
      {-1, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f, -0.28444138169288635f,
       -0.18477343022823334f, -0.09105003625154495f, 0, 0.07958029955625534f, 0.16093020141124725f,
       0.24611230194568634f, 0.33791524171829224f, 0.44070982933044434f, 0.5626170039176941f,
       0.7229568362236023f, 1},
      {0, 1 / 192.0f, 2 / 3.0f, 1, 1 / 3.0f, 0.5f, 1 / 6.0f, 0.25f, 0, -1 / 192.0f, -2 / 3.0f, -1,
       -1 / 3.0f, -0.5f, -1 / 6.0f, -0.25f}};
  return kTables[element == SPRAT_FP4];
}

}  // namespace sprat
