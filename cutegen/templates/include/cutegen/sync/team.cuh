// A named barrier for some of a CTA's warps, and the "last CTA finishes the work" pattern across CTAs.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

// The CTA's first kThreads threads.
template <int kThreads>
struct Team {
  CUTE_DEVICE static void sync() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

  // Returns whether this is the last of `count` teams to call. If so, it sees what all of them wrote before, and the
  // counter is zero again. No team waits for another, so they need not run at the same time.
  CUTE_DEVICE static bool arrives_last(unsigned* counter, int count) {
    sync();  // the whole team's writes are ahead of the release
    unsigned before = 0;
    if (threadIdx.x == 0 && count > 1) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(counter), "r"(count - 1)
                   : "memory");
    }
    __syncwarp();
    int last = before == count - 1;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, 1, %1, p; selp.u32 %0, 1, 0, p; }"
                 : "+r"(last)
                 : "n"(kThreads)
                 : "memory");
    return last;
  }
};

}  // namespace cutegen
