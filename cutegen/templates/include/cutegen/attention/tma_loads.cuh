// Loads of Q, K and V by TMA, for the prefill kernels' producer warps.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cutegen/arch/tma.cuh"
#include "cutegen/attention/work.cuh"

namespace cutegen {

// Loads kRows rows into a stage, which stores them as consecutive swizzle atom columns. With a kStep of 2, 8-bit rows
// fill every other atom column of a 16-bit buffer.
template <int kRows, int kStep = 1, class Buffer>
CUTE_DEVICE void tma_load_tile(const cute::TmaDescriptor& map, int outer, int row, int head, Buffer& buffer, int stage,
                               uint64_t* barrier, L2Hint hint) {
  CUTE_UNROLL
  for (int atom_column = 0; atom_column < Buffer::kRows / kRows; atom_column += kStep) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(hint), buffer.box(stage, atom_column * kRows),
                                 atom_column * Buffer::kColumns, head, row, outer);
  }
}

// K or V as one contiguous tensor. A whole warp calls a source's `find` before it waits for a stage, and `load` after.
template <int kBlockKeys>
struct ContiguousSource {
  static constexpr int kKeys = kBlockKeys;
  const cute::TmaDescriptor& map;

  CUTE_DEVICE int find(const Work& work, int key) const { return work.k_row + key; }

  template <class Buffer>
  CUTE_DEVICE void load(const Work& work, int, int row, Buffer& buffer, int stage, uint64_t* barrier) const {
    if (cute::elect_one_sync()) {
      tma_load_tile<kKeys>(map, work.outer, row, work.kv_head, buffer, stage, barrier, L2Hint::EVICT_NORMAL);
    }
  }
};

// Zeroes a key's row in each atom column. The swizzle stays within a row, and the lanes start in different banks.
template <int kKeys, class Buffer>
CUTE_DEVICE void zero_key(Buffer& buffer, int stage, int key) {
  constexpr int kVectors = Buffer::kTileBytes / Buffer::kRows / 16;
  CUTE_NO_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    CUTE_UNROLL
    for (int first = 0; first < Buffer::kRows; first += kKeys) {
      reinterpret_cast<uint4*>(buffer.box(stage, first + key))[unsigned(i + key) % kVectors] = {};
    }
  }
}

}  // namespace cutegen
