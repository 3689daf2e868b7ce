// A named barrier for some of a CTA's warps, and the "last CTA finishes the work" pattern across CTAs.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

// Synchronizes kThreads threads on a named barrier, and returns whether the vote of any of them is true. Their warps
// must be converged.
template <int kThreads>
CUTE_DEVICE int any_at_barrier(int barrier, int vote) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(vote)
               : "r"(barrier), "n"(kThreads)
               : "memory");
  return vote;
}

// Counts one of `count` arrivals, and returns the number of earlier ones. The last sees all that was written ahead of
// the others, and wraps the counter back to zero.
CUTE_DEVICE unsigned count_arrival(void* counter, int count) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return earlier;
}

// The CTA's first kThreads threads.
template <int kThreads>
struct Team {
  static constexpr int kBarrier = 1;

  CUTE_DEVICE static void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory"); }

  // Returns whether this is the last of `count` teams to call. If so, it sees what all of them wrote before, and the
  // counter is zero again. No team waits for another, so they need not run at the same time.
  CUTE_DEVICE static bool arrives_last(unsigned* counter, int count) {
    sync();  // the whole team's writes are ahead of the release
    unsigned before = 0;
    if (threadIdx.x == 0 && count > 1) before = count_arrival(counter, count);
    __syncwarp();
    return any_at_barrier<kThreads>(kBarrier, before == count - 1);
  }
};

}  // namespace cutegen
