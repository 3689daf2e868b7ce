// The TMA store epilogue. Consumers write their wgmma accumulators to shared memory, and an epilogue warp sends them
// on. That warp also finds the tile's place, fences and waits for TMA, which would each stall a consumer for hundreds
// of cycles.
//
// The two meet in a pipeline with one stage for each consumer warpgroup. A stage holds the warpgroup's part of one N
// sub-tile, as boxes of 64 rows by one swizzle span that lie one below the other.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cutegen/arch/convert.cuh"
#include "cutegen/arch/tma.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

constexpr int kBoxRows = 64;

// Writes a warp's 16 rows by kColumns to its warpgroup's stage. `values(4 j + 2 r + c)` is this lane's value in row
// lane / 4 + 8 r and column 8 j + 2 (lane % 4) + c.
template <int kColumns, class Staging, class Values>
CUTE_DEVICE void stage_warp_rows(Staging& staging, int warp, const Values& values) {
  using T = typename Staging::Element;
  constexpr int kBoxColumns = Staging::kColumns;
  const int lane = fresh_lane();
  const auto place = [&](int row, int first_column, int offset) {
    return staging.at(warp % 4 * 16 + row, first_column % kBoxColumns | offset, warp / 4) +
           first_column / kBoxColumns * kBoxRows * kBoxColumns;
  };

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
}

// Writes a warp's part of a swap-AB tile, whose wgmma rows are 64 output columns, 16 for each warp. The stage gets one
// row for each of the `tokens`, from the start of `box` on.
template <class Staging, class Values>
CUTE_DEVICE void stage_swap_ab_rows(Staging& staging, int warp, int box, const Values& values, int tokens) {
  using T = typename Staging::Element;
  static_assert(Staging::kColumns == 64 && sizeof(T) == 2);
  const int lane = fresh_lane();
  T* first =
      staging.at(lane % 8 + lane / 16 * 8, warp % 4 * 16 + (lane & 8), warp / 4) + box * kBoxRows * Staging::kColumns;
  CUTE_UNROLL
  for (int piece = 0; piece < cute::size(values) / 8; ++piece) {
    if (16 * piece >= tokens) break;
    const auto word = [&](int i) { return pack_pair<T>(values(8 * piece + 2 * i), values(8 * piece + 2 * i + 1)); };
    auto* target = reinterpret_cast<cute::uint128_t*>(first + 16 * piece * Staging::kColumns);
    cute::SM90_U16x8_STSM_T::copy(word(0), word(1), word(2), word(3), *target);
  }
}

// Stores `rows` rows of a stage from `first_row` on with ordinary stores, where TMA could not stop at the edge.
template <class Staging, class T>
CUTE_DEVICE void copy_rows(Staging& staging, int stage, int first_row, T* target, int64_t stride, int rows,
                           int columns) {
  constexpr int kVector = 16 / sizeof(T), kRowLanes = Staging::kColumns / kVector;
  const int lane = fresh_lane(), column = lane % kRowLanes * kVector;
  CUTE_NO_UNROLL
  for (int row = lane / kRowLanes; row < rows && column < columns; row += 32 / kRowLanes) {
    *reinterpret_cast<uint4*>(target + row * stride + column) =
        *reinterpret_cast<const uint4*>(staging.at(first_row + row, column, stage));
  }
  __syncwarp();
}

// One warp's end of the pipeline. Every consumer warp pushes each sub-tile, and the epilogue warp pops it.
template <class Stores>
struct StoreQueue {
  static_assert(Stores::kStages == 2);
  Stores& stores;
  uint32_t phase = 0;

  // `write()` fills the warp's part of its warpgroup's stage.
  template <class Write>
  CUTE_DEVICE void push(int warp, Write write) {
    stores.wait_empty({warp / 4, phase});  // TMA has read the previous sub-tile
    write();
    stores.arrive({warp / 4, phase});
    // One lane has arrived. If that branch ended where the caller's branches meet, ptxas would take the pipeline's
    // state out of the uniform registers, which costs a main loop 5% on an H200.
    __syncwarp();
    phase ^= 1;
  }

  // `send(stage)` starts the TMA stores. They have read shared memory when this returns.
  template <class Send>
  CUTE_DEVICE void pop(Send send) {
    CUTE_NO_UNROLL
    for (int stage = 0; stage < 2; ++stage) {
      stores.wait_full({stage, phase});  // the warpgroup has written the sub-tile
      proxy_fence();                     // TMA will see those writes
      send(stage);
      cute::tma_store_arrive();
    }
    cute::tma_store_wait<1>();
    stores.release({0, phase});
    cute::tma_store_wait<0>();
    stores.release({1, phase});
    phase ^= 1;
  }
};

}  // namespace cutegen
