// Arithmetic on two 16-bit floats packed in a word.
#pragma once

#include "cutegen/arch/convert.cuh"

namespace cutegen {

template <class T>
struct Pair {
  static constexpr bool kHalf = cute::is_same_v<T, cutlass::half_t>;
  using Native = cute::conditional_t<kHalf, __half2, __nv_bfloat162>;
  static constexpr int kMantissa = kHalf ? 10 : 7, kBias = kHalf ? 15 : 127;

  CUTE_DEVICE static constexpr uint32_t both(uint32_t bits) { return bits * 0x10001; }
  CUTE_DEVICE static constexpr uint32_t power_of_two(int exponent) { return both(kBias + exponent << kMantissa); }
  CUTE_DEVICE static Native in(uint32_t word) { return reinterpret_cast<const Native&>(word); }
  CUTE_DEVICE static uint32_t out(Native pair) { return reinterpret_cast<const uint32_t&>(pair); }
  CUTE_DEVICE static uint32_t sub(uint32_t a, uint32_t b) { return out(__hsub2_rn(in(a), in(b))); }
  CUTE_DEVICE static uint32_t mul(uint32_t a, uint32_t b) { return out(__hmul2_rn(in(a), in(b))); }
  CUTE_DEVICE static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) { return out(__hfma2(in(a), in(b), in(c))); }

  // Broadcasts one half of the word to both halves, which the arithmetic instructions do for free.
  CUTE_DEVICE static uint32_t spread(uint32_t word, int half) {
    if constexpr (kHalf) {
      return out(half ? __high2half2(in(word)) : __low2half2(in(word)));
    } else {
      return out(half ? __high2bfloat162(in(word)) : __low2bfloat162(in(word)));
    }
  }
};

// Returns (word & mask) | bits in one lop3, which the compiler does not find with two constants.
CUTE_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

}  // namespace cutegen
