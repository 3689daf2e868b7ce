// A warp's way from wgmma's accumulators to global memory: through its own boxes in shared memory,
// then by TMA. No other warp takes part, so none waits for another.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cutlass/arch/barrier.h>

#include "cutegen/convert.cuh"
#include "cutegen/copy.cuh"
#include "cutegen/grid.cuh"

namespace cutegen {

// Stores 16 rows by kColumns at (row, column), clipped to the tensor. `values(4 j + 2 r + c)` is this lane's
// value in row lane / 4 + 8 r and column 8 j + 2 (lane % 4) + c.
template <int kColumns, class Staging, class Values>
CUTE_DEVICE void store_warp_rows(Staging& staging, int warp, const cute::TmaDescriptor& map, int row,
                                 int column, const Values& values) {
  using T = typename Staging::Element;
  constexpr int kBoxColumns = Staging::kColumns, kBoxes = kColumns / kBoxColumns;
  const int lane = lane_index();
  const auto place = [&](int box_row, int first_column, int offset) {
    return staging.at(box_row, first_column % kBoxColumns | offset,
                      warp * kBoxes + first_column / kBoxColumns);
  };

  cute::tma_store_wait<0>();  // TMA has read what the boxes held before
  __syncwarp();
  CUTE_UNROLL
  for (int j = 0; j < kColumns / 8; j += 2) {
    if constexpr (sizeof(T) == 2) {
      const auto word = [&](int i) { return pack_pair<T>(values(4 * j + 2 * i), values(4 * j + 2 * i + 1)); };
      auto* target = reinterpret_cast<cute::uint128_t*>(place(lane % 16, 8 * j, lane / 16 * 8));
      cute::SM90_U32x4_STSM_N::copy(word(0), word(1), word(2), word(3), *target);
    } else {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float pair[] = {values(4 * j + 2 * i), values(4 * j + 2 * i + 1)};
        store_vector(place(lane / 4 + i % 2 * 8, 8 * (j + i / 2), lane % 4 * 2), pair);
      }
    }
  }
  cute::tma_store_fence();  // makes each lane's writes visible to TMA
  __syncwarp();
  if (cute::elect_one_sync()) {
    CUTE_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      cute::SM90_TMA_STORE_2D::copy(&map, staging.box(warp * kBoxes + box),
                                    column + box * kBoxColumns, row);
    }
    cute::tma_store_arrive();
  }
}

// Shared memory must outlive the stores that read it.
CUTE_DEVICE void finish_stores() { cute::tma_store_wait<0>(); }

}  // namespace cutegen
