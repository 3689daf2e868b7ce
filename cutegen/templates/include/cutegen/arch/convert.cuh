// Conversions between fp32 and the stored types, rounding to nearest even.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

// Packs two values into one word, with `low` at the lower address.
template <class T>
CUTE_DEVICE uint32_t pack_pair(float low, float high) {
  static_assert(sizeof(T) == 2);
  if constexpr (cute::is_same_v<T, cutlass::half_t>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// Converts to e4m3 on targets without the instruction. It saturates, and keeps a NaN.
CUTE_DEVICE uint32_t round_to_e4m3(float value) {
  constexpr uint32_t kLeastNormal = 127 - 6;  // e4m3's least exponent, as fp32 stores it
  const float magnitude = fminf(fabsf(value), 448.0f);
  const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, kLeastNormal);
  // In a sum with a number 2^20 times as large, fp32's last place is e4m3's. So the low bits count those places,
  // rounded.
  const uint32_t places = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(exponent + 20 << 23))) & 31;
  return value != value ? 0x7f : (exponent - kLeastNormal) * 8 + places | __float_as_uint(value) >> 31 << 7;
}

CUTE_DEVICE uint16_t pack_e4m3_pair(float low, float high) {
  if constexpr (Target::kFp8Conversions) return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  return round_to_e4m3(low) | round_to_e4m3(high) << 8;
}

// Writes kCount values with one aligned access. 8-bit types saturate.
template <class T, int kCount>
CUTE_DEVICE void store_vector(T* target, const float (&values)[kCount]) {
  constexpr int kWords = kCount * sizeof(T) / 4;
  Vector<uint32_t, kWords> words;
  CUTE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      words.value[i] = __float_as_uint(values[i]);
    } else if constexpr (sizeof(T) == 2) {
      words.value[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    } else if constexpr (cute::is_same_v<T, int8_t>) {
      const auto byte = [&](int at) -> uint32_t {
        return uint8_t(min(max(__float2int_rn(values[4 * i + at]), -128), 127)) << 8 * at;
      };
      words.value[i] = byte(0) | byte(1) | byte(2) | byte(3);
    } else {
      static_assert(cute::is_same_v<T, cutlass::float_e4m3_t>);
      const auto pair = [&](int first) -> uint32_t { return pack_e4m3_pair(values[first], values[first + 1]); };
      words.value[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    }
  }
  *reinterpret_cast<Vector<uint32_t, kWords>*>(target) = words;
}

CUTE_DEVICE cutlass::float_e4m3_t to_e4m3(float value) {
  return cutlass::float_e4m3_t::bitcast(uint8_t(pack_e4m3_pair(value, 0)));
}

// Reads kCount values with one aligned access, or gives zeros. Unlike a branch around the call, the
// predicate leaves the compiler free to start several loads before it converts any.
template <class T, int kCount>
CUTE_DEVICE void load_vector(const T* source, float (&values)[kCount], bool inside = true) {
  using Words = Vector<uint32_t, kCount * sizeof(T) / 4>;
  Words words = {};
  if (inside) words = *reinterpret_cast<const Words*>(source);
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words.value[i]);
    } else {
      values[i] = float(T::bitcast(uint16_t(words.value[i / 2] >> i % 2 * 16)));
    }
  }
}

}  // namespace cutegen
