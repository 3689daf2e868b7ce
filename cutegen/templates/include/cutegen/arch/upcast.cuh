// Upcasts 8-bit values to 16-bit floats. Every number is exact, and a NaN stays a NaN.
#pragma once

#include "cutegen/arch/pair.cuh"

namespace cutegen {

// Works like __byte_perm, but bit 3 of a selector fills its byte with the sign of the selected byte.
CUTE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// Moves the fields of two e4m3 bytes into place, which leaves them 2^(bias - 7) times too small. A NaN becomes the next
// number after the largest.
template <class To, int kLow, int kHigh>
CUTE_DEVICE uint32_t move_fields(uint32_t word) {
  constexpr int kShift = Pair<To>::kMantissa - 3;
  const uint32_t extended = permute_bytes(word, 0, (kLow | kHigh << 8) * 0x11 | 0x8080);
  return extended << kShift & Pair<To>::both(0x8000 | 0x7f << kShift);
}

// Turns the NaNs that move_fields changed back into fp16 NaNs. Only their seven set bits carry into the exponent's top
// bit.
CUTE_DEVICE uint32_t restore_nans(uint32_t moved) { return mask_and_set(moved + 0x00800080, 0x40004000, moved); }

// Upcasts bytes kLow and kHigh of a word to a pair.
template <class To, class From, int kLow, int kHigh>
CUTE_DEVICE uint32_t upcast(uint32_t word) {
  using P = Pair<To>;
  constexpr uint32_t kSpread = kLow | kHigh << 8;
  if constexpr (cute::is_same_v<From, int8_t> && P::kHalf) {
    // Under an exponent of 2^10, a byte is added to 1024.
    return P::sub(__byte_perm(word ^ 0x80808080, P::power_of_two(10), kSpread | 0x5050),
                  P::power_of_two(10) | P::both(128));
  } else if constexpr (cute::is_same_v<From, int8_t>) {
    // bf16 has room for seven bits. The eighth, in the exponent, doubles the 128 that is taken off.
    const uint32_t bytes = __byte_perm(word, 0, kSpread);
    return P::sub(mask_and_set(bytes, P::both(0x7f), P::power_of_two(7)),
                  mask_and_set(bytes, P::both(0x80), P::power_of_two(7)));
  } else if constexpr (!P::kHalf && Target::kFp8Conversions) {
    // No instruction converts e4m3 to bf16. An fp32 that came from e4m3 has all its bits in the upper half.
    const float2 wide = __half22float2(Pair<cutlass::half_t>::in(upcast<cutlass::half_t, From, kLow, kHigh>(word)));
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  } else if constexpr (Target::kFp8Conversions) {
    // The instruction takes either half of a word, so one permutation serves the even bytes and the odd ones.
    static_assert((kHigh == kLow + 1 && kLow % 2 == 0) || kHigh == kLow + 2);
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(halves[0]), "=h"(halves[1])
        : "r"(kHigh == kLow + 1 ? word : __byte_perm(word, 0, 0x3120)));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[kLow > 0]));
    return word;
  } else if constexpr (P::kHalf) {
    return P::mul(restore_nans(move_fields<To, kLow, kHigh>(word)), P::power_of_two(P::kBias - 7));
  } else {
    // A NaN has become 480. Times 1.125 * 2^119, only that value overflows, and infinity times zero is NaN.
    const uint32_t value = P::mul(move_fields<To, kLow, kHigh>(word), P::power_of_two(P::kBias - 7));
    return P::fma(P::mul(value, P::power_of_two(119) | P::both(0x10)), 0, value);
  }
}

// Upcasts eight adjacent bytes, keeping their order.
template <class To, class From>
CUTE_DEVICE uint4 upcast_eight(uint2 bytes) {
  return {upcast<To, From, 0, 1>(bytes.x), upcast<To, From, 2, 3>(bytes.x), upcast<To, From, 0, 1>(bytes.y),
          upcast<To, From, 2, 3>(bytes.y)};
}

}  // namespace cutegen
