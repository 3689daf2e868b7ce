// Bringing a row of bf16 queries into fp16's range, for GEMMs on 8-bit keys, which upcast most cheaply to fp16.
#pragma once

#include "cutegen/arch/convert.cuh"

namespace cutegen {

// Returns the larger magnitude in each half of two pairs of bf16 values, of which `most` has no signs.
CUTE_DEVICE uint32_t larger_magnitudes(uint32_t most, uint32_t pair) { return __vmaxu2(most, pair & 0x7fff7fff); }

// A power of two brings the row's amax to 2^14, and fp16 then holds every value within 2^-31 of it exactly.
struct HalfRange {
  int exponent;  // the biased exponent of the power of two that undoes the scaling
  float factor;

  // The whole warp calls this. Four adjacent lanes hold a row, and each gives the largest magnitudes of its part.
  CUTE_DEVICE explicit HalfRange(uint32_t most) : exponent(max(most >> 23, most >> 7 & 0xff)) {
    exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 1));
    exponent = max(max(exponent, __shfl_xor_sync(~0u, exponent, 2)), 15) - 14;
    factor = __uint_as_float(254 - exponent << 23);
  }

  CUTE_DEVICE float unit() const { return __uint_as_float(exponent << 23); }

  CUTE_DEVICE uint32_t downcast(uint32_t pair) const {
    const float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
    return pack_pair<cutlass::half_t>(low * factor, high * factor);
  }
};

}  // namespace cutegen
