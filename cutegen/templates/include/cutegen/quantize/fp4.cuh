// The arithmetic of dynamic quantization to MXFP4 and NVFP4.
//
// Each code times its scales is exact in the activations' own 16-bit type. A GEMM on the rounded 16-bit values thus
// adds the same products as one on the codes.
#pragma once

#include "cutegen/quantize/scales.cuh"

namespace cutegen {

constexpr float kLargestE2m1 = 6;

// A value after rounding to the nearest e2m1. Ties go to the even code, and large values saturate.
struct RoundedE2m1 {
  uint32_t code;
  float value;

  CUTE_DEVICE explicit RoundedE2m1(float exact) {
    const float magnitude = fminf(fabsf(exact), kLargestE2m1);
    const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, 127u);
    // In a sum with a number 2^22 times as large, fp32's last place is e2m1's.
    const float large = __uint_as_float(exponent + 22 << 23), sum = __fadd_rn(magnitude, large);
    code = (exponent - 127) * 2 + (__float_as_uint(sum) & 7) | __float_as_uint(exact) >> 31 << 3;
    value = copysignf(__fsub_rn(sum, large), exact);
  }
};

// A group's scale as it is stored, and the value of its code 1, which includes the token's scale.
struct GroupScale {
  uint8_t byte;
  float step;
};

// The scales of T's values in groups of 32 (MXFP4) or 16 (NVFP4).
template <class T, int kGroup>
struct Fp4Scales {
  static constexpr bool kHalf = cute::is_same_v<T, cutlass::half_t>, kNvfp4 = kGroup == 16;
  // These bounds keep the rounded values within T's range: a larger magnitude could round up to infinity, and a smaller
  // step could give values between T's subnormals.
  static constexpr float kLargest = (kNvfp4 ? 1.875f : 1.5f) * (kHalf ? 0x1p15f : 0x1p127f);
  static constexpr float kLeastStep = kHalf ? 0x1p-23f : 0x1p-120f;

  float token;  // a power of two

  CUTE_DEVICE explicit Fp4Scales(float largest) {
    constexpr float kLargestE4m3 = 448, kLeastE4m3 = 0x1p-9f;
    const float exact = fminf(largest, kLargest) / (kLargestE2m1 * kLargestE4m3);
    token = kNvfp4 ? power_of_two_above(fmaxf(exact, kLeastStep / kLeastE4m3)) : 1;
  }

  // MXFP4 takes the smallest power of two that clips nothing, and NVFP4 the nearest e4m3.
  CUTE_DEVICE GroupScale of_group(float largest) const {
    const float exact = fminf(largest, kLargest) / kLargestE2m1;
    if constexpr (kNvfp4) {
      const cutlass::float_e4m3_t scale = to_e4m3(exact / token);
      const __half as_half = __ushort_as_half(scale.raw() << 7);  // e4m3's bits, with a bias that is 8 too large
      return {scale.raw(), __half2float(as_half) * 0x1p8f * token};
    } else {
      const float step = power_of_two_above(fmaxf(exact, kLeastStep));
      return {uint8_t(__float_as_uint(step) >> 23), step};
    }
  }
};

}  // namespace cutegen
