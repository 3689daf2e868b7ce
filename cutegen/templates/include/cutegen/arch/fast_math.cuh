// The special function unit's instructions, without the compiler's care for subnormal results.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

constexpr float kLog2E = 1.4426950408889634f;

CUTE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

CUTE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTE_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf, these keep a NaN.
CUTE_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

CUTE_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace cutegen
