// The mbarrier, and the fences that go with it.
#pragma once

#include <cutlass/arch/barrier.h>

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

// An mbarrier. With kBounded, a wait that lasts five seconds fails an assertion that gives the barrier's name.
//
// CUTLASS wraps only the mbarrier of sm90 and later, which came with TMA. The mbarrier of sm80 counts no transaction
// bytes, and cannot suspend a thread.
template <bool kBounded>
struct Barrier {
  using Native = cutlass::arch::ClusterTransactionBarrier;

  uint64_t word;

  CUTE_DEVICE void init(int arrivals) {
    if constexpr (Target::kTma) {
      Native::init(&word, arrivals);
    } else {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }
  }

  CUTE_DEVICE void arrive() {
    if constexpr (Target::kTma) {
      Native::arrive(&word);
    } else {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
    }
  }

  CUTE_DEVICE void expect_bytes(int bytes) { Native::arrive_and_expect_tx(&word, bytes); }

  CUTE_DEVICE void wait(int phase, const char* name) {
    if constexpr (kBounded) {
      const uint64_t start = nanoseconds();
      while (!try_wait(phase)) {
        if (nanoseconds() - start > 5'000'000'000) {
          __assertfail(name, "barrier.cuh", __LINE__, "a barrier wait timed out", sizeof(char));
        }
      }
    } else if constexpr (Target::kTma) {
      Native::wait(&word, phase);
    } else {
      while (!try_wait(phase)) {
      }
    }
    compiler_fence();
  }

  // Returns whether the phase has completed, without waiting.
  CUTE_DEVICE bool has_passed(int phase) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return done;
  }

 private:
  CUTE_DEVICE uint32_t address() const { return cute::cast_smem_ptr_to_uint(&word); }

  CUTE_DEVICE bool try_wait(int phase) {
    if constexpr (Target::kTma) return Native::try_wait(&word, phase);
    const bool done = has_passed(phase);
    if (!done) __nanosleep(32);  // polling would take issue slots from the warps that have work
    return done;
  }
};

// Makes newly initialized barriers visible to a cluster of `ctas`. The barriers' own fence has ordered their
// initialization, so this does without the GPU-wide fence of an ordinary cluster barrier.
CUTE_DEVICE void publish_barriers(int ctas) {
  compiler_fence();
  if (ctas > 1) cute::cluster_arrive_relaxed();
  __syncthreads();
  if (ctas > 1) cute::cluster_wait();
  compiler_fence();
}

}  // namespace cutegen
