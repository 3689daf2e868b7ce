// Quantization under a scale that need not cover the values.
#pragma once

#include "cutegen/quantize/scales.cuh"

namespace cutegen {

// Returns the quotient. One that is far past `range` skips the correction step, which would turn an infinity into a
// NaN.
CUTE_DEVICE float saturating_quotient(float value, const Divisor& divisor, float range) {
  const float estimate = value * divisor.reciprocal;
  return fabsf(estimate) > 2 * range ? estimate : divisor.divide(value);
}

}  // namespace cutegen
