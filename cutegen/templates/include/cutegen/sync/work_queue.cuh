// A small ring of notes, in which one warp describes each piece of work to the CTA's other roles.
#pragma once

#include "cutegen/sync/pipeline.cuh"
#include "cutegen/arch/tensors.cuh"

namespace cutegen {

struct ThisWarp {
  struct PerLane {
    int own = 0;
    CUTE_DEVICE int& operator[](int) { return own; }
  };

  template <class F> CUTE_DEVICE static void each(F f) { f(fresh_lane()); }
  template <class F> CUTE_DEVICE static int sum(F f) { return __reduce_add_sync(~0u, int(f(fresh_lane()))); }
  template <class F> CUTE_DEVICE static int most(F f) { return __reduce_max_sync(~0u, int(f(fresh_lane()))); }
  template <class F> CUTE_DEVICE static unsigned ballot(F f) { return __ballot_sync(~0u, f(fresh_lane())); }
  CUTE_DEVICE static void running_sums(PerLane values, PerLane& sums) { sums.own = warp_prefix_sum(values.own); }
  CUTE_DEVICE static int count(unsigned bits) { return __popc(bits); }
};

// A GEMM's next tile is claimed when only so many blocks of this one remain to be requested. Tiles that share their
// weights then start at about the same time, however long the ones before them were.
constexpr int kClaimLead = 8;

// Hands out the tiles that follow the first of each of `takers`. A whole warp calls these.
struct TileCounter {
  unsigned* words;  // tiles claimed and takers finished; both are zero between launches

  // The result is lane 0's, and takes a trip to L2.
  CUTE_DEVICE int claim(unsigned takers) const { return lane_index() == 0 ? takers + atomicAdd(words, 1) : 0; }

  CUTE_DEVICE void retire(unsigned takers) const {
    if (lane_index() == 0 && atomicInc(words + 1, takers - 1) == takers - 1) atomicExch(words, 0);
  }
};

template <class Note, class Storage>
CUTE_DEVICE Note& work_at(Storage& shared, int stage) {
  static_assert(sizeof(Note) == decltype(shared.work)::kTileBytes);
  return *reinterpret_cast<Note*>(shared.work.box(stage));
}

// Where a CTA's tile stands in a ring that advances once for each. One register serves all such rings.
template <class Ring>
CUTE_DEVICE typename Ring::Cursor place_in(const Ring&, unsigned tile) {
  return {int(tile % Ring::kStages), tile / Ring::kStages % 2};
}

// A whole warp calls this. `describe()` gives the note, once the ring has room for it.
template <class Storage, class Describe>
CUTE_DEVICE auto post_work(Storage& shared, unsigned tile, Describe describe) {
  const auto at = place_in(shared.tiles, tile);
  shared.tiles.wait_empty(at);  // every role has finished the tile that stood here
  auto note = describe();
  if (lane_index() == 0) work_at<decltype(note)>(shared, at.stage) = note;
  shared.tiles.arrive(at);
  return note;
}

// Calls `visit(work)` for each of the CTA's tiles.
template <class Note, class Storage, class Visit>
CUTE_DEVICE void follow_tiles(Storage& shared, Visit visit) {
  for (unsigned tile = 0;; ++tile) {
    const auto at = place_in(shared.tiles, tile);
    shared.tiles.wait_full(at);  // the scheduler has described the tile
    const Note& work = work_at<Note>(shared, at.stage);
    if (work.is_end()) return;
    visit(work);
    shared.tiles.release(at);
    __syncwarp();
  }
}

}  // namespace cutegen
