// The arithmetic of dynamic quantization to 8 bits.
#pragma once

#include "cutegen/arch/convert.cuh"

namespace cutegen {

// Returns the largest value in each group of kLanes adjacent lanes.
template <int kLanes>
CUTE_DEVICE float max_across_lanes(float value) {
  CUTE_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <int kCount>
CUTE_DEVICE float largest_magnitude(const float (&values)[kCount]) {
  float largest = 0.0f;
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// Repeated division by one divisor. A correction step makes the quotient round as a true division does, at three
// instructions per value and with no branch.
struct Divisor {
  float value, reciprocal;

  CUTE_DEVICE float divide(float dividend) const {
    const float estimate = dividend * reciprocal;
    return fmaf(-fmaf(estimate, value, -dividend), reciprocal, estimate);
  }
};

CUTE_DEVICE float power_of_two_above(float value) {
  constexpr uint32_t kMantissa = (1u << 23) - 1;
  return __uint_as_float((__float_as_uint(value) + kMantissa) & ~kMantissa);
}

// Returns the scale that maps a block's amax to `range`, which by default is e4m3's. The floor keeps the scale of an
// all-zero block, and its reciprocal, finite.
template <bool kPowerOfTwo>
CUTE_DEVICE Divisor block_scale(float largest, float range = 448.0f) {
  constexpr float kFloor = 1e-4f;
  float scale = fmaxf(largest, kFloor) / range;
  if constexpr (kPowerOfTwo) scale = power_of_two_above(scale);
  return {scale, __frcp_rn(scale)};
}

}  // namespace cutegen
