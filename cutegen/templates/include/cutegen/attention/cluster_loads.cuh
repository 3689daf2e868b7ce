// Prefill by a cluster of two CTAs, which divide a tile's rows and share its K and V by TMA multicast.
#pragma once

#include "cutegen/attention/paged_loads.cuh"

namespace cutegen {

constexpr int kClusterCtas = 2;
constexpr uint16_t kBothCtas = 0b11;

// Narrows the descriptor of a cluster's tile to the `cta_tokens` tokens of one CTA, which may get none. Both CTAs keep
// the tile's KV blocks, so they run the same loop.
CUTE_DEVICE void keep_own_tokens(Work& work, int rank, int cta_tokens) {
  const int skipped = rank * cta_tokens;
  work.token += skipped, work.position += skipped, work.q_row += skipped;
  work.tokens = clamped(work.tokens - skipped, 0, cta_tokens);
}

// Loads one swizzle atom column of a KV block to `target` in both CTAs, and counts its bytes on `barrier` in both. A
// whole warp calls this, with what the source's `find` has returned.
template <int kKeys, class T>
CUTE_DEVICE void multicast_atom_column(const ContiguousSource<kKeys>& source, const Work& work, int, int row,
                                       int column, T* target, uint64_t* barrier) {
  if (cute::elect_one_sync()) {
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&source.map, barrier, kBothCtas, uint64_t(L2Hint::EVICT_NORMAL), target,
                                           column, work.kv_head, row, work.outer);
  }
}

template <int kKeys, class T, class Table>
CUTE_DEVICE void multicast_atom_column(const PagedSource<kKeys, T, Table>& source, const Work& work, int key, int pages,
                                       int column, T* target, uint64_t* barrier) {
  constexpr int kAtomColumns = 128 / sizeof(T);
  const int head = uniform(work.kv_head);
  key = uniform(key);
  int slot = source.first_slot(work, key);
  CUTE_NO_UNROLL
  for (int row = 0, box = 0; row < kKeys; row += source.box_keys, ++box) {
    if (box == 32) pages = source.find(work, key + row), box = 0;
    const int page = __shfl_sync(~0u, pages, box);
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&source.map, barrier, kBothCtas, uint64_t(L2Hint::EVICT_NORMAL),
                                             target + row * kAtomColumns, column, head, slot, page);
    }
    slot = slot + source.box_keys < source.table.size.slots ? slot + source.box_keys : 0;
  }
}

}  // namespace cutegen
