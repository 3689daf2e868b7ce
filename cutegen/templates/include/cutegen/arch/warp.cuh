// A thread's place in the launch, and the order between launches.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

namespace cutegen {

// Tells the compiler that the warp agrees on a value, so that what follows from it can live in uniform
// registers.
CUTE_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

CUTE_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

CUTE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Read anew each time. The compiler would otherwise hold all that follows from it in scarce registers.
CUTE_DEVICE int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The sum of `value` over this lane and those below it.
CUTE_DEVICE int warp_prefix_sum(int value) {
  CUTE_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(~0u, value, distance);
    if (fresh_lane() >= distance) value += below;
  }
  return value;
}

// With dependent launch, a kernel may start while its predecessor in the stream still runs. A thread calls
// this before it first reads or writes global memory.
CUTE_DEVICE void wait_for_predecessor() {
  if constexpr (Target::kDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start its own set-up. It still waits for this one to finish.
CUTE_DEVICE void admit_successor() {
  if constexpr (Target::kDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace cutegen
