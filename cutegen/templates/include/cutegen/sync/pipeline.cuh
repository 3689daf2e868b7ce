// Barriers, and the ring of stages that is built from them.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cutegen/arch/cp_async.cuh"
#include "cutegen/arch/warp.cuh"

#ifndef __CUDACC_RTC__  // nvcc hides it under NDEBUG
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif

namespace cutegen {

// Keeps the compiler from moving memory accesses across a barrier operation.
CUTE_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// Orders the thread's ordinary accesses to shared memory with those of the async proxy, which TMA and wgmma use.
CUTE_DEVICE void proxy_fence() {
  if constexpr (Target::kTma) cutlass::arch::fence_view_async_shared();
}

CUTE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// An mbarrier. With kBounded, a wait that lasts five seconds fails an assertion that gives its name.
//
// CUTLASS wraps only the kind that came with TMA. The earlier kind counts no bytes, and cannot suspend a thread.
template <bool kBounded>
struct Barrier {
  using Native = cutlass::arch::ClusterTransactionBarrier;

  uint64_t word;

  CUTE_DEVICE void init(int arrivals) {
    if constexpr (Target::kTma) {
      Native::init(&word, arrivals);
    } else {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(address()), "r"(arrivals) : "memory");
    }
  }

  CUTE_DEVICE void arrive() {
    if constexpr (Target::kTma) {
      Native::arrive(&word);
    } else {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(address()) : "memory");
    }
  }

  CUTE_DEVICE void expect_bytes(int bytes) { Native::arrive_and_expect_tx(&word, bytes); }

  CUTE_DEVICE void wait(int phase, const char* name) {
    if constexpr (kBounded) {
      const uint64_t start = nanoseconds();
      while (!try_wait(phase)) {
        if (nanoseconds() - start > 5'000'000'000) {
          __assertfail(name, "pipeline.cuh", __LINE__, "a barrier wait timed out", sizeof(char));
        }
      }
    } else if constexpr (Target::kTma) {
      Native::wait(&word, phase);
    } else {
      while (!try_wait(phase)) {}
    }
    compiler_fence();
  }

 private:
  CUTE_DEVICE uint32_t address() const { return cute::cast_smem_ptr_to_uint(&word); }

  CUTE_DEVICE bool try_wait(int phase) {
    if constexpr (Target::kTma) return Native::try_wait(&word, phase);
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address()), "r"(phase) : "memory");
    if (!done) __nanosleep(32);  // polling would take issue slots from the warps that have work
    return done;
  }
};

// Publishes fresh barriers to a cluster of `ctas`. Their own fence has ordered the initialisation, so
// this does without the GPU-wide fence of an ordinary cluster barrier.
CUTE_DEVICE void publish_barriers(int ctas) {
  compiler_fence();
  if (ctas > 1) cute::cluster_arrive_relaxed();
  __syncthreads();
  if (ctas > 1) cute::cluster_wait();
  compiler_fence();
}

// A role's position in the ring. Work comes in runs, such as the K blocks of one tile.
//
// With kUnrolled, every run starts at stage 0 and its loop is unrolled over the stages, which makes
// every address in it a constant. That pays where each instruction competes with the tensor cores.
// Since a run may end anywhere in the ring, each stage then keeps a phase of its own.
template <int kStages, bool kUnrolled>
struct Cursor {
  int stage = 0;
  uint32_t phases = 0;

  CUTE_DEVICE int phase() const { return kUnrolled ? phases >> stage & 1 : phases; }

  CUTE_DEVICE void advance() {
    phases ^= kUnrolled ? 1u << stage : stage == kStages - 1;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  CUTE_DEVICE void begin_run() {
    if constexpr (kUnrolled) stage = 0;
  }

  // Calls `step` for the first `count` stages of a run. Each call advances the cursor once.
  template <class Step>
  CUTE_DEVICE void repeat(int count, Step step) {
    CUTE_NO_UNROLL
    while (true) {
      CUTE_UNROLL
      for (int i = 0; i < (kUnrolled ? kStages : 1); ++i) {
        if constexpr (kUnrolled) stage = i;
        if (count <= i) return;
        step();
      }
      count -= kUnrolled ? kStages : 1;
    }
  }
};

// Loaders wait for a stage to be empty and fill it; consumers wait for it to be full and release it.
template <class Protocol>
struct Pipeline {
  static constexpr int kStages = Protocol::kStages;
  static constexpr bool kMulticast = Protocol::kMulticast;
  // compute-sanitizer's racecheck does not let one lane arrive for its warp, so in debug kernels all do.
  static constexpr bool kEveryLane = Protocol::kBounded;
  static constexpr int kWarpLanes = kEveryLane ? 32 : 1;  // that arrive for a warp
  using Cursor = cutegen::Cursor<kStages, Protocol::kUnrolled>;
  using Barrier = cutegen::Barrier<Protocol::kBounded>;
  template <int kBytes>
  using Copy = CpAsync<kBytes, Protocol::kPrefetch>;

  Barrier full[kStages];
  Barrier empty[kStages];

  // One thread calls this, ahead of publish_barriers. Here and below, `ctas` counts the CTAs that
  // multicast into each other's stages: a stage is empty once all their consumers have left it.
  CUTE_DEVICE void init(int ctas = 1) {
    CUTE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(Protocol::kFullArrivals * (Protocol::kFilledByWarps ? kWarpLanes : 1));
      empty[stage].init(Protocol::kEmptyArrivals * ctas * kWarpLanes);
    }
    if constexpr (Target::kTma) cutlass::arch::fence_barrier_init();
  }

  // A fresh barrier passes a wait on the phase before its first, so the first lap does not block.
  CUTE_DEVICE void wait_empty(Cursor at) {
    empty[at.stage].wait(at.phase() ^ 1, Protocol::empty_name());
  }

  // Announces the stage's TMA bytes, a peer's multicast included, and returns their barrier.
  CUTE_DEVICE uint64_t* expect_tma(Cursor at, int absent_bytes = 0) {
    full[at.stage].expect_bytes(Protocol::kTmaBytes - absent_bytes);
    return &full[at.stage].word;
  }

  // The calling thread's arrival takes place when all its cp.async copies have landed.
  CUTE_DEVICE void arrive_after_copies(Cursor at) { cp_async_arrive(&full[at.stage].word); }

  // Each thread of a warp calls this once it has made its ordinary stores to the stage.
  CUTE_DEVICE void arrive(Cursor at) {
    compiler_fence();
    Protocol::kFilledByWarps ? arrive_as_warp(full[at.stage]) : full[at.stage].arrive();
  }

  CUTE_DEVICE void wait_full(Cursor at) { full[at.stage].wait(at.phase(), Protocol::full_name()); }

  // A whole warp calls this once it has read all that it needs from the stage, where only wgmma reads what TMA wrote.
  CUTE_DEVICE void release(Cursor at, int ctas = 1) {
    if constexpr (!kMulticast) {
      arrive_as_warp(empty[at.stage]);
    } else if constexpr (kEveryLane) {
      for (int rank = 0; rank < ctas; ++rank) Barrier::Native::arrive(&empty[at.stage].word, rank, true);
    } else {
      __syncwarp();
      Barrier::Native::arrive(&empty[at.stage].word, lane_index(), lane_index() < ctas);
    }
  }

  // The same for a warp that has read the stage with ordinary loads or ldmatrix, where TMA refills it. The barrier does
  // not order those loads before the async proxy's writes, so without the fence they could see the next contents.
  CUTE_DEVICE void release_after_loads(Cursor at) {
    if constexpr (Protocol::kTmaBytes > 0) proxy_fence();
    release(at);
  }

  // Holds a loader, and so its CTA, until no peer can still arrive on its barriers.
  CUTE_DEVICE void drain(Cursor at, int ctas) {
    if (ctas > 1) {
      CUTE_NO_UNROLL
      for (int i = 0; i < kStages; ++i, at.advance()) wait_empty(at);
    }
  }

 private:
  CUTE_DEVICE static void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (kEveryLane || lane_index() == 0) barrier.arrive();
  }
};

}  // namespace cutegen
