// The value of each number format's code, which is in the low bits of the argument.
#pragma once

#include "state.cuh"

inline float from_bf16(u32 code) { return __uint_as_float(code << 16); }

inline float from_fp16(u32 code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)code));
  return value;
}

inline float from_e4m3(u32 code) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(code & 255)));
  return from_fp16(pair);
}

inline float from_e2m1(u32 code) {
  constexpr u32 kDoubled = 0xc8643210;  // 0, 0.5, 1, 1.5, 2, 3, 4 and 6, in four bits each
  return (code & 8 ? -0.5f : 0.5f) * (kDoubled >> 4 * (code & 7) & 15);
}

// Returns fp64, since the product of two such scales can leave fp32's range when the scaled sum does not.
inline double from_ue8m0(u32 code) {
  code &= 255;
  return __longlong_as_double(code == 255 ? ~0ull : u64(code - 127 + 1023) << 52);
}
