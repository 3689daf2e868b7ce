// Prefix sums and maxima over a CTA, with one barrier each.
#pragma once

#include "cutegen/arch/warp.cuh"

namespace cutegen {

// Reads the thread's index again on each call. Around a long loop, the compiler would otherwise keep everything derived
// from it in registers.
CUTE_DEVICE unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

struct PrefixSum {
  int before, total;  // over the earlier threads or warps, and over all
};

template <int kWarps>
struct BlockScan {
  static_assert(kWarps <= 32);

  // 2 x 32 words of shared memory. Calls alternate between the halves, so a call's barrier also protects the half that
  // the previous call read.
  int* warp_sums;
  int half = 0;

  // Takes each warp's value from its last lane.
  CUTE_DEVICE PrefixSum over_warps(int value) {
    const int lane = fresh_lane(), warp = fresh_thread() / 32;
    int* sums = warp_sums + half;
    half ^= 32;
    if (lane == 31) sums[warp] = value;
    __syncthreads();  // every warp's value is written
    const int sum = lane < kWarps ? sums[lane] : 0;
    return {__reduce_add_sync(~0u, lane < warp ? sum : 0), __reduce_add_sync(~0u, sum)};
  }

  // Returns the greatest of all threads' values, for each of two.
  CUTE_DEVICE uint2 greatest(uint2 values) {
    static_assert(kWarps <= 16);
    uint2* slots = reinterpret_cast<uint2*>(warp_sums + half);
    half ^= 32;
    values = {__reduce_max_sync(~0u, values.x), __reduce_max_sync(~0u, values.y)};
    if (fresh_lane() == 0) slots[fresh_thread() / 32] = values;
    __syncthreads();  // every warp's values are written
    values = slots[fresh_lane() % kWarps];
    return {__reduce_max_sync(~0u, values.x), __reduce_max_sync(~0u, values.y)};
  }

  CUTE_DEVICE PrefixSum over_threads(int value) {
    const int inclusive = warp_prefix_sum(value);
    const PrefixSum warps = over_warps(inclusive);
    return {warps.before + inclusive - value, warps.total};
  }
};

}  // namespace cutegen
