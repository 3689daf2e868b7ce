// The TMA store epilogue: a warp writes its wgmma accumulators to its own staging boxes in shared memory, and stores
// them by TMA. In a regular tile no other warp takes part, so none waits for another.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/copy_sm90.hpp>

#include "cutegen/arch/convert.cuh"
#include "cutegen/arch/tma.cuh"
#include "cutegen/arch/warp.cuh"

namespace cutegen {

// Writes 16 rows by kColumns to the boxes. `values(4 j + 2 r + c)` is this lane's value in row lane / 4 + 8 r
// and column 8 j + 2 (lane % 4) + c.
template <int kColumns, class Staging, class Values>
CUTE_DEVICE void stage_warp_rows(Staging& staging, int warp, const Values& values) {
  using T = typename Staging::Element;
  constexpr int kBoxColumns = Staging::kColumns, kBoxes = kColumns / kBoxColumns;
  const int lane = fresh_lane();
  const auto place = [&](int box_row, int first_column, int offset) {
    return staging.at(box_row, first_column % kBoxColumns | offset, warp * kBoxes + first_column / kBoxColumns);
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
        if constexpr (sizeof(T) == 4) {
          store_vector(target, pair);
        } else {
          *reinterpret_cast<uint16_t*>(target) = pack_e4m3_pair(pair[0], pair[1]);
        }
      }
    }
  }
  cute::tma_store_fence();  // makes each lane's writes visible to TMA
  __syncwarp();
}

// Stages a warpgroup's swap-AB tile, whose wgmma rows are 64 output columns, 16 for each warp. Each 16 of the `rows` go
// to one box. The boxes are dealt out among the warps, which have kBoxes each.
template <int kBoxes, class Staging, class Values>
CUTE_DEVICE void stage_swap_ab_rows(Staging& staging, int warp, const Values& values, int rows) {
  using T = typename Staging::Element;
  static_assert(Staging::kColumns == 64 && sizeof(T) == 2);
  const auto sync = [&] { cutlass::arch::NamedBarrier::sync(128, warp / 4); };
  const int lane = fresh_lane();
  T* first = staging.at(lane % 8 + lane / 16 * 8, warp % 4 * 16 + (lane & 8), warp / 4 * 4 * kBoxes);
  cute::tma_store_wait<0>();
  sync();  // every warp's boxes have been read
  CUTE_UNROLL
  for (int box = 0; box < cute::size(values) / 8; ++box) {
    if (16 * box >= rows) break;
    const auto word = [&](int i) { return pack_pair<T>(values(8 * box + 2 * i), values(8 * box + 2 * i + 1)); };
    auto* target = reinterpret_cast<cute::uint128_t*>(first + (box % 4 * kBoxes + box / 4) * 16 * Staging::kColumns);
    cute::SM90_U16x8_STSM_T::copy(word(0), word(1), word(2), word(3), *target);
  }
  cute::tma_store_fence();
  sync();  // every warp's part of them is visible to TMA
}

// One lane calls `send(box, its first column)` for kBoxes that lie side by side, which starts a TMA store.
template <int kBoxes, class Staging, class Send>
CUTE_DEVICE void send_boxes(Staging& staging, int first, Send send) {
  if (cute::elect_one_sync()) {
    CUTE_UNROLL
    for (int box = 0; box < kBoxes; ++box) send(staging.box(first + box), box * Staging::kColumns);
    cute::tma_store_arrive();
  }
}

// Stores a corner of the boxes with ordinary stores, where TMA could not stop at the edge.
template <int kBoxes, class Staging, class T>
CUTE_DEVICE void copy_boxes(Staging& staging, int first, T* target, int64_t stride, int rows, int columns) {
  constexpr int kVector = 16 / sizeof(T), kRowLanes = Staging::kColumns / kVector;
  const int lane = fresh_lane(), column = lane % kRowLanes * kVector;
  CUTE_NO_UNROLL
  for (int row = lane / kRowLanes; row < rows; row += 32 / kRowLanes) {
    CUTE_UNROLL
    for (int box = 0, offset = column; box < kBoxes; ++box, offset += Staging::kColumns) {
      const uint4 vector = *reinterpret_cast<const uint4*>(staging.at(row, column, first + box));
      if (offset < columns) *reinterpret_cast<uint4*>(target + row * stride + offset) = vector;
    }
  }
  __syncwarp();
}

// Shared memory must outlive the stores that read it.
CUTE_DEVICE void finish_stores() { cute::tma_store_wait<0>(); }

}  // namespace cutegen
