// A thread's lane and warp, and warp-level primitives.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

namespace cutegen {

// Tells the compiler that the warp agrees on a value, so that what follows from it can live in uniform
// registers.
CUTE_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

CUTE_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

CUTE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Reads the lane index again on each call. The compiler would otherwise keep everything derived from it in registers.
CUTE_DEVICE int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Returns the inclusive prefix sum of `value` over the warp's lanes.
CUTE_DEVICE int warp_prefix_sum(int value) {
  CUTE_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(~0u, value, distance);
    if (fresh_lane() >= distance) value += below;
  }
  return value;
}

}  // namespace cutegen
