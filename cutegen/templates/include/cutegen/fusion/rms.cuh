// The arithmetic of RMSNorm. Every sum has a fixed order, so a row's bits depend on nothing else.
#pragma once

#include "cutegen/fusion/runs.cuh"

namespace cutegen {

CUTE_DEVICE float sum_of_squares(const float (&values)[kRunColumns]) {
  float sum = 0;
  CUTE_UNROLL
  for (float value : values) sum = fmaf(value, value, sum);
  return sum;
}

// Returns the sum over each group of `lanes` adjacent lanes, which is a power of two.
CUTE_DEVICE float sum_across_lanes(float value, int lanes = 32) {
  CUTE_UNROLL
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

template <int kCount>
CUTE_DEVICE float sum_of(const float (&values)[kCount]) {
  float sum = 0;
  CUTE_UNROLL
  for (float value : values) sum += value;
  return sum;
}

CUTE_DEVICE float inverse_rms(float squares, int columns, float eps) {
  return rsqrtf(__fdividef(squares, columns) + eps);
}

template <class T>
CUTE_DEVICE void normalize(float (&values)[kRunColumns], float factor, const Run& weight) {
  float gains[kRunColumns];
  unpack<T>(weight, gains);
  CUTE_UNROLL
  for (int i = 0; i < kRunColumns; ++i) values[i] = values[i] * factor * gains[i];
}

}  // namespace cutegen
