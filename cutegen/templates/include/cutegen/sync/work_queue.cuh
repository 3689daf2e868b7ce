// The parts of a persistent kernel's work queue that know no kernel. One warp claims tiles and passes their descriptors
// to the CTA's other roles; each kernel's source has the functions that push and pop them.
#pragma once

#include "cutegen/arch/tensors.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

// The `Warp` over which the schedulers run on the device. The tests substitute one that loops over 32 lanes.
struct ThisWarp {
  struct PerLane {
    int own = 0;
    CUTE_DEVICE int& operator[](int) { return own; }
  };

  template <class F>
  CUTE_DEVICE static void each(F f) {
    f(fresh_lane());
  }
  template <class F>
  CUTE_DEVICE static int sum(F f) {
    return __reduce_add_sync(~0u, int(f(fresh_lane())));
  }
  template <class F>
  CUTE_DEVICE static int most(F f) {
    return __reduce_max_sync(~0u, int(f(fresh_lane())));
  }
  template <class F>
  CUTE_DEVICE static unsigned ballot(F f) {
    return __ballot_sync(~0u, f(fresh_lane()));
  }
  CUTE_DEVICE static void running_sums(PerLane values, PerLane& sums) { sums.own = warp_prefix_sum(values.own); }
  CUTE_DEVICE static int count(unsigned bits) { return __popc(bits); }
};

// A GEMM's next tile is claimed when this many K blocks of the current one remain to be loaded. Tiles that share their
// weights then start at about the same time, however long the tiles before them were.
constexpr int kClaimAhead = 8;

// The atomic counter of a dynamic tile scheduler. Each of `takers` starts on its own tile, and claims later ones here.
// A whole warp calls these.
struct TileCounter {
  unsigned* words;  // tiles claimed and takers finished; both are zero between launches

  // Returns the next tile index in lane 0, after a round trip to L2.
  CUTE_DEVICE int claim(unsigned takers) const { return lane_index() == 0 ? takers + atomicAdd(words, 1) : 0; }

  CUTE_DEVICE void retire(unsigned takers) const {
    if (lane_index() == 0 && atomicInc(words + 1, takers - 1) == takers - 1) atomicExch(words, 0);
  }
};

// Returns the state, at a CTA's `tile`-th tile, of a pipeline that advances once per tile. One register serves them
// all.
template <class Pipeline>
CUTE_DEVICE typename Pipeline::State state_of_tile(const Pipeline&, unsigned tile) {
  return {int(tile % Pipeline::kStages), tile / Pipeline::kStages % 2};
}

}  // namespace cutegen
