// Barriers, and the ring of stages that is built from them.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cutegen/grid.cuh"

namespace cutegen {

// Keeps the compiler from moving memory accesses across a barrier operation.
CUTE_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

CUTE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// An mbarrier. With kBounded, a wait that lasts five seconds fails an assertion that gives its name.
template <bool kBounded>
struct Barrier {
  using Native = cutlass::arch::ClusterTransactionBarrier;

  uint64_t word;

  CUTE_DEVICE void init(int arrivals) { Native::init(&word, arrivals); }

  CUTE_DEVICE void expect_bytes(int bytes) { Native::arrive_and_expect_tx(&word, bytes); }

  CUTE_DEVICE void wait(int phase, const char* name) {
    if constexpr (kBounded) {
      const uint64_t start = nanoseconds();
      while (!Native::try_wait(&word, phase)) {
        if (nanoseconds() - start > 5'000'000'000) {
          __assertfail(name, __FILE__, __LINE__, "a barrier wait timed out", sizeof(char));
        }
      }
    } else {
      Native::wait(&word, phase);
    }
    compiler_fence();
  }
};

// Publishes fresh barriers to the cluster. Their own fence has ordered the initialisation, so this
// does without the GPU-wide fence of an ordinary cluster barrier.
CUTE_DEVICE void cluster_sync_barriers() {
  compiler_fence();
  cute::cluster_arrive_relaxed();
  __syncthreads();
  cute::cluster_wait();
  compiler_fence();
}

// A role's position in the ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  int phase = 0;

  CUTE_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// Loaders wait for a stage to be empty and fill it; consumers wait for it to be full and release it.
template <class Protocol>
struct Pipeline {
  static constexpr int kStages = Protocol::kStages;
  using Cursor = cutegen::Cursor<kStages>;
  using Barrier = cutegen::Barrier<Protocol::kBounded>;

  Barrier full[kStages];
  Barrier empty[kStages];

  // One thread calls this. The CTA, or with multicast the cluster, must then synchronise.
  CUTE_DEVICE void init() {
    CUTE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(Protocol::kFullArrivals);
      empty[stage].init(Protocol::kEmptyArrivals);
    }
    cutlass::arch::fence_barrier_init();
  }

  // A fresh barrier passes a wait on the phase before its first, so the first lap does not block.
  CUTE_DEVICE void wait_empty(Cursor at) {
    empty[at.stage].wait(at.phase ^ 1, Protocol::empty_name());
  }

  // Announces the stage's TMA bytes, a peer's multicast included, and returns their barrier.
  CUTE_DEVICE uint64_t* expect_tma(Cursor at) {
    full[at.stage].expect_bytes(Protocol::kTmaBytes);
    return &full[at.stage].word;
  }

  // The calling thread's arrival takes place when all its cp.async copies have landed.
  CUTE_DEVICE void arrive_after_copies(Cursor at) {
    compiler_fence();
    cutlass::arch::cpasync_barrier_arrive_noinc(&full[at.stage].word);
  }

  CUTE_DEVICE void wait_full(Cursor at) { full[at.stage].wait(at.phase, Protocol::full_name()); }

  // A whole warp calls this once it has read all that it needs from the stage.
  CUTE_DEVICE void release(Cursor at) {
    __syncwarp();
    const int lane = lane_index();
    if constexpr (Protocol::kCtas == 1) {
      if (lane == 0) Barrier::Native::arrive(&empty[at.stage].word);
    } else {
      Barrier::Native::arrive(&empty[at.stage].word, lane, lane < Protocol::kCtas);
    }
  }

  // Holds a loader, and so its CTA, until no peer can still arrive on its barriers.
  CUTE_DEVICE void drain(Cursor at) {
    if constexpr (Protocol::kCtas > 1) {
      CUTE_NO_UNROLL
      for (int i = 0; i < kStages; ++i, at.advance()) wait_empty(at);
    }
  }
};

}  // namespace cutegen
