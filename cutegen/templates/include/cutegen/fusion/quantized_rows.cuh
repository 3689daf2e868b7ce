// Quantizes rows that are in registers, to the bits that quantize_fp8 or scaled_quantize would give for them.
#pragma once

#include "cutegen/arch/warp.cuh"
#include "cutegen/fusion/runs.cuh"
#include "cutegen/quantize/saturate.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

constexpr int kScaleColumns = 128;

// Stores a run in FP8, with a scale for the 128 columns that its half warp holds. The whole warp calls this, and a run
// that is not `inside` must be zero.
template <class T>
CUTE_DEVICE void store_block_scaled(const Run& run, cutlass::float_e4m3_t* codes, float* scale, bool inside,
                                    bool power_of_two) {
  constexpr int kBlockLanes = kScaleColumns / kRunColumns;
  float values[kRunColumns];
  unpack<T>(run, values);
  const float largest = max_across_lanes<kBlockLanes>(largest_magnitude(values));
  const Divisor divisor = power_of_two ? block_scale<true>(largest) : block_scale<false>(largest);
  CUTE_UNROLL
  for (float& value : values) value = divisor.divide(value);
  if (inside) store_vector(codes, values);
  if (inside && lane_index() % kBlockLanes == 0) *scale = divisor.value;
}

// Stores the row that the CTA's first kWarps warps hold, with one scale: `*given`, or else the row's own. A thread's
// run i starts at column 8 * (32 * kWarps * i + threadIdx.x), and is zero past the row's end.
template <class T, class Out, int kRuns, int kWarps>
CUTE_DEVICE void store_row_scaled(const Run (&runs)[kRuns], Out* codes, int columns, float* scale, const float* given,
                                  uint32_t (&reports)[kWarps]) {
  constexpr bool kKeepsNan = !cute::is_same_v<Out, int8_t>;
  constexpr float kRange = kKeepsNan ? 448 : 127;
  float own = given ? *given : 0, largest = 0;
  if (!given || !kKeepsNan) {
    uint32_t bits = 0;  // of a magnitude; among them a NaN is the largest
    CUTE_UNROLL
    for (const Run& run : runs) {
      float values[kRunColumns];
      unpack<T>(run, values);
      if constexpr (kKeepsNan) {
        bits = max(bits, __float_as_uint(largest_magnitude(values)));
      } else {
        CUTE_UNROLL
        for (float value : values) bits = max(bits, __float_as_uint(value) & 0x7fffffff);
      }
    }
    bits = __reduce_max_sync(~0u, bits);
    if (lane_index() == 0) reports[threadIdx.x / 32] = bits;
    Team<32 * kWarps>::sync();  // every warp has reported
    largest = __uint_as_float(__reduce_max_sync(~0u, reports[lane_index() % kWarps]));
    if (!given) own = block_scale<false>(largest, kRange).value;
  }
  // int8 has no NaN, so the row's scale carries it into the results.
  if (threadIdx.x == 0) *scale = isnan(largest) ? largest : own;

  const Divisor divisor{own, __frcp_rn(own)};
  CUTE_UNROLL
  for (int i = 0, column = threadIdx.x * kRunColumns; i < kRuns; ++i, column += 32 * kWarps * kRunColumns) {
    if (column >= columns) break;
    float values[kRunColumns];
    unpack<T>(runs[i], values);
    CUTE_UNROLL
    for (float& value : values) value = saturating_quotient(value, divisor, kRange);
    store_vector(codes + column, values);
  }
}

}  // namespace cutegen
