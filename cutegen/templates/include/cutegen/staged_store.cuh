// A warp's way from wgmma's accumulators to global memory: through its own boxes in shared memory,
// then by TMA. No other warp takes part, so none waits for another.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cutlass/arch/barrier.h>

#include "cutegen/convert.cuh"
#include "cutegen/copy.cuh"
#include "cutegen/grid.cuh"

namespace cutegen {

// Stores 16 rows by kColumns. `values(4 j + 2 r + c)` is this lane's value in row lane / 4 + 8 r and column
// 8 j + 2 (lane % 4) + c. One lane calls `send(box, its first column)`, which starts a TMA store.
template <int kColumns, class Staging, class Values, class Send>
CUTE_DEVICE void store_warp_rows(Staging& staging, int warp, const Values& values, Send send) {
  using T = typename Staging::Element;
  constexpr int kBoxColumns = Staging::kColumns, kBoxes = kColumns / kBoxColumns;
  const int lane = sizeof(T) == 1 ? fresh_lane() : lane_index();  // bytes have too many places to keep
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
        T* target = place(lane / 4 + i % 2 * 8, 8 * (j + i / 2), lane % 4 * 2);
        if constexpr (sizeof(T) == 4) store_vector(target, pair);
        else *reinterpret_cast<uint16_t*>(target) = __nv_cvt_float2_to_fp8x2({pair[0], pair[1]}, __NV_SATFINITE, __NV_E4M3);
      }
    }
  }
  cute::tma_store_fence();  // makes each lane's writes visible to TMA
  __syncwarp();
  if (cute::elect_one_sync()) {
    CUTE_UNROLL
    for (int box = 0; box < kBoxes; ++box) send(staging.box(warp * kBoxes + box), box * kBoxColumns);
    cute::tma_store_arrive();
  }
}

// Shared memory must outlive the stores that read it.
CUTE_DEVICE void finish_stores() { cute::tma_store_wait<0>(); }

}  // namespace cutegen
