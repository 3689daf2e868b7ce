// The operations of a user's function for which C++ has no operator with torch's meaning. They avoid branches, so
// that the elements of a tile can be interleaved.
#pragma once

#include "cutegen/arch/fast_math.cuh"

namespace cutegen::scalar {

using cutegen::fast_exp2;
using cutegen::fast_tanh;

CUTE_DEVICE float inf() { return __int_as_float(0x7f800000); }
CUTE_DEVICE float nan() { return __int_as_float(0x7fffffff); }

// Returns an index within [0, size). A negative `i` becomes the last, so this is for those that cannot be negative.
CUTE_DEVICE int bound(int i, int size) { return unsigned(i) < unsigned(size - 1) ? i : size - 1; }

// Returns an index within [0, size). A negative one counts from the end, as in Python.
CUTE_DEVICE int index(int i, int size) { return bound(i >= 0 ? i : i < -size ? 0 : i + size, size); }

// Returns a row's pointer into global memory. The compiler would otherwise add the row's 64-bit offset to each index.
template <class T>
CUTE_DEVICE const T* settled(const T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

CUTE_DEVICE int abs(int x) { return x < 0 ? -x : x; }
CUTE_DEVICE float abs(float x) { return fabsf(x); }
CUTE_DEVICE int min(int a, int b) { return a < b ? a : b; }
CUTE_DEVICE int max(int a, int b) { return a > b ? a : b; }
CUTE_DEVICE float min(float a, float b) { return min_or_nan(a, b); }
CUTE_DEVICE float max(float a, float b) { return max_or_nan(a, b); }

// A count outside [0, 32) shifts every bit out.
CUTE_DEVICE int shl(int x, int count) { return unsigned(count) < 32 ? int(unsigned(x) << count) : 0; }
CUTE_DEVICE int shr(int x, int count) { return x >> (unsigned(count) < 32 ? count : 31); }

// A quotient is rounded down, and a remainder has the divisor's sign. An integer divided by 0 gives 0 for both.
CUTE_DEVICE int floordiv(int a, int b) {
  const int dividend = b > 0 ? a : b < 0 ? -a : 0;
  const int sign = dividend >> 31;  // for a negative x, floor(x / y) = ~(~x / y)
  return int(unsigned(dividend ^ sign) / unsigned(max(abs(b), 1))) ^ sign;
}

CUTE_DEVICE int mod(int a, int b) { return b == 0 ? 0 : int(unsigned(a) - unsigned(floordiv(a, b)) * unsigned(b)); }

CUTE_DEVICE float fast_div(float a, float b) { return __fdividef(a, b); }
CUTE_DEVICE float fast_log2(float x) { return __log2f(x); }
CUTE_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(x * -kLog2E)); }

// erf with an absolute error below 1e-6, at a third of erff's instructions. The polynomial is a minimax fit of
// log2(erfc(x)) / x, and keeps falling beyond the fitted range.
CUTE_DEVICE float fast_erf(float x) {
  const float a = fabsf(x);
  const float high = fmaf(fmaf(-0.00294415723f, a, 0.0295900404f), a, -0.148665622f);
  return copysignf(1.0f - fast_exp2(a * fmaf(fmaf(high, a, -0.918509364f), a, -1.62788904f)), x);
}

// One Newton step on the SFU's quotient, after which a quotient that fp32 can hold is exact.
CUTE_DEVICE float div(float a, float b) {
  const float reciprocal = __fdividef(1.0f, b), rough = a * reciprocal;
  const float refined = fmaf(fmaf(-b, rough, a), reciprocal, rough);
  return fabsf(refined) < inf() && rough != 0.0f ? refined : rough;
}

CUTE_DEVICE float mod(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

CUTE_DEVICE float floordiv(float a, float b) { return b == 0.0f ? div(a, b) : rintf(div(a - mod(a, b), b)); }

// sinf and cosf keep a table in local memory for huge angles. This takes whole turns off in two steps.
CUTE_DEVICE float within_half_turn(float x) {
  const float turns = rintf(x * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}

CUTE_DEVICE float sin(float x) { return __sinf(within_half_turn(x)); }
CUTE_DEVICE float cos(float x) { return __cosf(within_half_turn(x)); }

}  // namespace cutegen::scalar
