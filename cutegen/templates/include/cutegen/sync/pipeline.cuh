// A producer-consumer pipeline: a circular buffer of stages, each with a full and an empty mbarrier.
#pragma once

#include "cutegen/arch/cp_async.cuh"
#include "cutegen/arch/pdl.cuh"
#include "cutegen/sync/barrier.cuh"

namespace cutegen {

// A role's stage and phase in a pipeline.
//
// With kUnrolled, `repeat` is unrolled over the stages, which makes every address in its loop a constant. That pays
// where each instruction competes with the tensor cores.
template <int kStages, bool kUnrolled>
struct PipelineState {
  int stage = 0;
  uint32_t phases = 0;

  CUTE_DEVICE int phase() const { return phases; }

  CUTE_DEVICE void advance() {
    phases ^= stage == kStages - 1;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  // Calls `step` for the next `count` stages. Each call must advance the state once.
  template <class Step>
  CUTE_DEVICE void repeat(int count, Step step) {
    if constexpr (kUnrolled) {  // the unrolled loop starts at stage 0
      CUTE_NO_UNROLL
      for (; stage != 0; --count) {
        if (count <= 0) return;
        step();
      }
    }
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

enum PipelineOption : unsigned {
  kFilledByWarps = 1,    // producers arrive once per warp, not once per thread
  kMulticastStages = 2,  // the CTAs of a cluster fill each other's stages by TMA multicast
  kUnrolledStages = 4,   // loops are unrolled over the stages, as PipelineState describes
  kBulkCopies = 8,       // producer threads also issue bulk copies, whose bytes they announce themselves
  kAsyncCopies = 16,     // with kFilledByWarps, each producer thread also calls arrive_after_copies
};

// A debug kernel passes a struct of this form with the names of its barriers, which also bounds their waits.
struct UnnamedBarriers {
  CUTE_DEVICE static const char* full() { return ""; }
  CUTE_DEVICE static const char* empty() { return ""; }
};

// Producers wait for a stage to be empty and fill it. Consumers wait for it to be full and release it.
//
// kEmptyArrivals counts the consumer warps of one CTA. kFullArrivals counts the producer threads that arrive, including
// the one that announces the TMA bytes, or the producer warps with kFilledByWarps.
template <int kStageCount, int kStageTmaBytes, int kFullArrivals, int kEmptyArrivals, unsigned kOptions = 0,
          class Names = UnnamedBarriers>
struct Pipeline {
  static constexpr int kStages = kStageCount, kTmaBytes = kStageTmaBytes;
  static constexpr bool kMulticast = (kOptions & kMulticastStages) != 0, kByWarps = (kOptions & kFilledByWarps) != 0;
  static constexpr bool kBounded = !cute::is_same_v<Names, UnnamedBarriers>;
  // compute-sanitizer's racecheck does not let one lane arrive for its warp, so in debug kernels all do.
  static constexpr bool kEveryLane = kBounded;
  static constexpr int kWarpLanes = kEveryLane ? 32 : 1;  // the lanes that arrive for a warp
  using State = cutegen::PipelineState<kStages, (kOptions & kUnrolledStages) != 0>;
  using Barrier = cutegen::Barrier<kBounded>;

  Barrier full[kStages];
  Barrier empty[kStages];

  // One thread calls this before publish_barriers. Here and below, `ctas` counts the CTAs that multicast into each
  // other's stages: a stage is empty once the consumers of all of them have released it.
  CUTE_DEVICE void init(int ctas = 1) {
    CUTE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(kFullArrivals * (kByWarps ? kWarpLanes + (kOptions & kAsyncCopies ? 32 : 0) : 1));
      empty[stage].init(kEmptyArrivals * ctas * kWarpLanes);
    }
    if constexpr (Target::kTma) cutlass::arch::fence_barrier_init();
  }

  // A new barrier passes a wait on the phase before its first, so the first pass over the stages does not block.
  CUTE_DEVICE void wait_empty(State state) { empty[state.stage].wait(state.phase() ^ 1, Names::empty()); }

  // Returns whether wait_empty would pass at once. The whole warp calls this.
  CUTE_DEVICE bool is_empty(State state) { return __all_sync(~0u, empty[state.stage].has_passed(state.phase() ^ 1)); }

  // Announces the stage's TMA bytes, including a peer CTA's multicast, and returns the barrier for them.
  CUTE_DEVICE uint64_t* expect_tma(State state, int absent_bytes = 0) {
    full[state.stage].expect_bytes(kTmaBytes - absent_bytes);
    return &full[state.stage].word;
  }

  // Announces the bytes of bulk copies without arriving. One thread calls this before its warp issues them.
  CUTE_DEVICE void expect_bulk(State state, int bytes) {
    static_assert(kOptions & kBulkCopies);
    Barrier::Native::expect_transaction(&full[state.stage].word, bytes);
  }

  // The calling thread's arrival takes place when all its cp.async copies have landed.
  CUTE_DEVICE void arrive_after_copies(State state) { cp_async_arrive(&full[state.stage].word); }

  // Each thread of a warp calls this once it has made its ordinary stores to the stage.
  CUTE_DEVICE void arrive(State state) {
    compiler_fence();
    kByWarps ? arrive_as_warp(full[state.stage]) : full[state.stage].arrive();
  }

  // Returns whether wait_full would pass at once, and if so stands for it. The whole warp calls this.
  CUTE_DEVICE bool is_full(State state) { return __all_sync(~0u, full[state.stage].has_passed(state.phase())); }

  CUTE_DEVICE void wait_full(State state) { full[state.stage].wait(state.phase(), Names::full()); }

  // A whole warp calls this once it has read all that it needs from the stage, where only wgmma reads what TMA wrote.
  CUTE_DEVICE void release(State state, int ctas = 1) {
    if constexpr (!kMulticast) {
      arrive_as_warp(empty[state.stage]);
    } else if constexpr (kEveryLane) {
      for (int rank = 0; rank < ctas; ++rank) Barrier::Native::arrive(&empty[state.stage].word, rank, true);
    } else {
      __syncwarp();
      Barrier::Native::arrive(&empty[state.stage].word, lane_index(), lane_index() < ctas);
    }
  }

  // Releases a stage that the warp has read with ordinary loads or ldmatrix. If TMA refills it, the barrier does not
  // order those loads before the async proxy's writes, so without the fence they could see the next contents.
  CUTE_DEVICE void release_after_loads(State state) {
    if constexpr (kTmaBytes > 0 || kOptions & kBulkCopies) proxy_fence();
    release(state);
  }

  // The producer tail: keeps a producer, and so its CTA, alive until no peer CTA can still arrive on its barriers.
  CUTE_DEVICE void drain(State state, int ctas) {
    if (ctas > 1) {
      CUTE_NO_UNROLL
      for (int i = 0; i < kStages; ++i, state.advance()) wait_empty(state);
    }
  }

 private:
  CUTE_DEVICE static void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (kEveryLane || lane_index() == 0) barrier.arrive();
  }
};

}  // namespace cutegen
