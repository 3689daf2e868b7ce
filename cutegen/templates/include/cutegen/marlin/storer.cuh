// Scattering a wide Marlin tile's results.
#pragma once

#include "cutegen/marlin/tiles.cuh"

namespace cutegen {

// Moves the rows that the consumers have staged, each to its own place. An output has kChannels channels.
// Plain loads and stores take fewer instructions than a bulk copy for each row.
template <int kTileN, int kChannels, class Storage>
CUTE_DEVICE void store_tiles(Storage& shared, int n) {
  using T = typename decltype(shared.staging)::Element;
  constexpr int kRows = decltype(shared.staging)::kRows, kVector = 16 / sizeof(T);
  constexpr int kRowLanes = kTileN / kChannels / kVector, kPassRows = 32 / kRowLanes, kPasses = 4;  // in flight
  const int own_row = lane_index() / kRowLanes, own_column = lane_index() % kRowLanes * kVector;
  typename decltype(shared.staged)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int slot) {
    const int column = tile.channel / kChannels + own_column;
    CUTE_NO_UNROLL
    for (int first = 0; first < tile.rows; first += kRows, at.advance()) {
      shared.staged.wait_full(at);  // every consumer has laid its channels of these rows out
      const Address* targets = addresses(shared.targets, slot) + first + own_row;
      const int rows = column * kChannels < n ? min(tile.rows - first, kRows) : 0;
      CUTE_NO_UNROLL
      for (int row = 0; row < rows; row += kPasses * kPassRows) {
        Address target[kPasses];
        uint4 values[kPasses];
        CUTE_UNROLL
        for (int i = 0; i < kPasses; ++i) {
          target[i] = targets[row + i * kPassRows];
          values[i] = *reinterpret_cast<const uint4*>(shared.staging.at(own_row + row + i * kPassRows, own_column, at.stage));
        }
        CUTE_UNROLL
        for (int i = 0; i < kPasses; ++i) {
          if (target[i].used()) *reinterpret_cast<uint4*>(target[i].plus<T>(column)) = values[i];
        }
      }
      shared.staged.release(at);
    }
  });
}

}  // namespace cutegen
