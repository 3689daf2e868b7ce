// The allocation of tensor memory (TMEM), and its hand-over between warps.
//
// A barrier orders tcgen05's asynchronous operations only with a fence on each side of it. No test on another chip can
// see a missing fence, so all of them are in this file, and kernels use none directly.
#pragma once

#include <cute/arch/tmem_allocator_sm100.hpp>

#include "cutegen/arch/tcgen05.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

namespace tcgen05 {

CUTE_DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }

CUTE_DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

}  // namespace tcgen05

// The allocation of one CTA or of a pair, which lives in shared memory. Every thread calls both functions, and the
// warp for which `is_owner` holds does the work. In a pair it must be the same warp of both CTAs.
template <int kColumns, int kCtas>
struct TmemAllocation {
  using Allocator = cute::conditional_t<kCtas == 1, cute::TMEM::Allocator1Sm, cute::TMEM::Allocator2Sm>;

  uint32_t address;

  // Returns the address. This also publishes the barriers, so it takes the place of publish_barriers. It must precede
  // pdl_launch_dependents: a dependent CTA that took the SM's columns first would wait for this one forever.
  CUTE_DEVICE uint32_t allocate(bool is_owner) {
    __syncwarp();
    if constexpr (kCtas > 1) {  // the peer CTA has started, and has initialized its barriers
      compiler_fence();
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
    if (is_owner) {
      Allocator().allocate(kColumns, &address);
      Allocator().release_allocation_lock();
    }
    tcgen05::fence_before_sync();
    __syncthreads();  // the owner has written the address
    tcgen05::fence_after_sync();
    return uniform(address);
  }

  // Some thread must have waited for the last MMA's commit.
  CUTE_DEVICE void free(bool is_owner) {
    __syncwarp();
    tcgen05::fence_before_sync();
    kCtas > 1 ? cute::cluster_sync() : __syncthreads();  // no warp still uses TMEM, or the peer CTA's barriers
    tcgen05::fence_after_sync();
    if (is_owner) Allocator().free(address, kColumns);
  }
};

// Makes one arrival on the barrier, in each of kCtas, once all the warp's earlier MMAs have finished. They have then
// read their operands and written their accumulators. The whole MMA warp calls this.
template <int kCtas = 1, bool kBounded>
CUTE_DEVICE void commit_mmas(Barrier<kBounded>& barrier) {
  compiler_fence();
  if constexpr (kCtas == 1) {
    cutlass::arch::umma_arrive(&barrier.word);
  } else {
    cutlass::arch::umma_arrive_multicast_2x1SM(&barrier.word, 0b11);
  }
}

// Hands TMEM to another warp, with one arrival for the calling warp. In a pair, it arrives on the first CTA's barrier.
// The warp must have waited for its own loads and stores of TMEM.
template <int kCtas = 1, bool kBounded>
CUTE_DEVICE void release_tmem(Barrier<kBounded>& barrier) {
  tcgen05::fence_before_sync();
  __syncwarp();
  if constexpr (kCtas == 1) {
    if (lane_index() == 0) barrier.arrive();
  } else {
    Barrier<kBounded>::Native::arrive(&barrier.word, 0, lane_index() == 0);
  }
  compiler_fence();
}

// Waits for commit_mmas or release_tmem, or for an MMA's operands. A whole warp calls this before its next tcgen05
// operation.
template <bool kBounded>
CUTE_DEVICE void acquire_tmem(Barrier<kBounded>& barrier, int phase, const char* name) {
  barrier.wait(phase, name);
  __syncwarp();  // lanes may leave the wait apart, and tcgen05's instructions need the warp converged
  tcgen05::fence_after_sync();
}

// A pipeline from TMA to tcgen05's MMAs. The MMA warp releases a stage with a commit, so an empty stage is also a sign
// that its MMAs' accumulators are ready. In a pair, only the first CTA's full barriers are used.
//
// kCopyArrivals counts the producer threads that also call arrive_after_copies for each stage.
template <int kStageCount, int kStageTmaBytes, int kCtas, int kCopyArrivals, class Names = UnnamedBarriers>
struct OperandPipeline {
  static constexpr int kStages = kStageCount, kTmaBytes = kStageTmaBytes;
  using State = PipelineState<kStages, false>;
  using Barrier = cutegen::Barrier<!cute::is_same_v<Names, UnnamedBarriers>>;

  Barrier full[kStages];
  Barrier empty[kStages];

  // One thread calls this before TmemAllocation::allocate, and after it has initialized any lone barriers.
  CUTE_DEVICE void init() {
    CUTE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) full[stage].init(1), empty[stage].init(1 + kCopyArrivals);
    cutlass::arch::fence_barrier_init();
  }

  CUTE_DEVICE void wait_empty(State state) { empty[state.stage].wait(state.phase() ^ 1, Names::empty()); }

  // One thread of each CTA calls this. It returns the barrier for tma_load_operand.
  CUTE_DEVICE uint64_t* expect_tma(State state) {
    if (kCtas == 1 || cute::block_rank_in_cluster() == 0) full[state.stage].expect_bytes(kCtas * kTmaBytes);
    return &full[state.stage].word;
  }

  // Makes wait_multiplied also wait for the calling thread's cp.async copies, which the MMAs do not read.
  CUTE_DEVICE void arrive_after_copies(State state) { cp_async_arrive(&empty[state.stage].word); }

  CUTE_DEVICE void wait_full(State state) { acquire_tmem(full[state.stage], state.phase(), Names::full()); }

  // The MMA warp calls this once it has issued the stage's MMAs.
  CUTE_DEVICE void release(State state) { commit_mmas<kCtas>(empty[state.stage]); }

  // Waits for the stage's MMAs to finish. The caller must keep the MMA warp from getting kStages ahead of it.
  CUTE_DEVICE void wait_multiplied(State state) { acquire_tmem(empty[state.stage], state.phase(), Names::empty()); }
};

}  // namespace cutegen
