// Rotary position embedding (RoPE) on a thread's 8 columns. A row of the table has `half` cosines and then the sines.
#pragma once

#include "cutegen/fusion/runs.cuh"

namespace cutegen {

// Reads an index that may be 64 bits wide.
CUTE_DEVICE int64_t index_at(const int* words, bool is_wide) {
  return is_wide ? *reinterpret_cast<const int64_t*>(words) : *words;
}

// Rotates columns that are paired with their neighbors (GPT-J's style).
template <class Angle>
CUTE_DEVICE void rotate_interleaved(float (&values)[kRunColumns], const Angle* angles, int column, int half) {
  float cos[kRunColumns / 2], sin[kRunColumns / 2];
  load_vector(angles + column / 2, cos);
  load_vector(angles + half + column / 2, sin);
  CUTE_UNROLL
  for (int i = 0; i < kRunColumns / 2; ++i) {
    const float x = values[2 * i], y = values[2 * i + 1];
    values[2 * i] = x * cos[i] - y * sin[i], values[2 * i + 1] = y * cos[i] + x * sin[i];
  }
}

// Returns the column that NeoX's style pairs with `column`.
CUTE_DEVICE int partner_of(int column, int half) { return column < half ? column + half : column - half; }

// Rotates columns that are paired with `partners`, which lie `half` columns away (NeoX's style).
template <class Angle>
CUTE_DEVICE void rotate_halves(float (&values)[kRunColumns], const float (&partners)[kRunColumns], const Angle* angles,
                               int column, int half) {
  const bool is_first = column < half;
  const int pair = is_first ? column : column - half;
  float cos[kRunColumns], sin[kRunColumns];
  load_vector(angles + pair, cos);
  load_vector(angles + half + pair, sin);
  CUTE_UNROLL
  for (int i = 0; i < kRunColumns; ++i)
    values[i] = values[i] * cos[i] + (is_first ? -partners[i] : partners[i]) * sin[i];
}

}  // namespace cutegen
