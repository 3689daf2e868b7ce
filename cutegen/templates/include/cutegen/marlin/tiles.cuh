// Marlin's tiles. A scheduler warp runs some tiles ahead and describes each in the work ring, so that
// neither the loaders nor the consumers wait for routing tables.
#pragma once

#include "cutegen/moe/routing.cuh"
#include "cutegen/scheduler/tile_order.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

constexpr int kSlab = 64, kBlock = 128;  // the channels and columns of a packed block

struct alignas(16) TileHead {
  int expert;   // -1 after the last tile
  int channel;  // the first
  int rows;     // up to the last that is in use

  CUTE_DEVICE bool is_end() const { return uniform(expert) < 0; }
};

// Calls `work(head, slot)` for each of the CTA's tiles. A whole warp calls this.
template <class Storage, class Work>
CUTE_DEVICE void for_each_tile(Storage& shared, Work work, bool inputs_ready = false) {
  unsigned tile = 0;
  follow_tiles<TileHead>(shared, [&](TileHead head) __attribute__((always_inline)) {
    head = {uniform(head.expert), uniform(head.channel), uniform(head.rows)};
    if (!inputs_ready) wait_for_predecessor();  // this late, so that a dense weight's first tile is described by then
    work(head, place_in(shared.tiles, tile++).stage);
  });
}

// Where a row of x or of out starts. The scheduler works it out once, for all the tile's blocks.
struct Address {
  int64_t bits;  // -1 for no row

  CUTE_DEVICE bool used() const { return bits >= 0; }

  template <class T>
  CUTE_DEVICE T* plus(int count) const { return static_cast<T*>(__cvta_global_to_generic(bits + count * int64_t(sizeof(T)))); }
};

template <class Buffer>
CUTE_DEVICE Address* addresses(Buffer& buffer, int slot) { return reinterpret_cast<Address*>(buffer.box(slot)); }

// The scheduler's end of that ring.
template <class Storage, class X, class Out>
struct TileWriter {
  static constexpr int kPerLane = decltype(Storage::targets)::kColumns / 32;

  Storage& shared;
  X x;
  Out out;
  unsigned tile = 0;

  // Skips a tile with no expert or no row, and then returns false. `to_row(slot, index, row)` and `to_tile(slot)`
  // add to the description.
  template <class Routing, class ToRow, class ToTile>
  CUTE_DEVICE bool describe(const Routing& routing, Origin origin, ToRow to_row, ToTile to_tile) {
    const int lane = lane_index(), expert = routing.expert(origin.m);
    int target[kPerLane], rows = 0;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) target[i] = routing.target(origin.m, 32 * i + lane);
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows = target[i] < 0 ? rows : 32 * i + lane + 1;
    rows = __reduce_max_sync(~0u, rows);
    if (expert < 0 || rows == 0) return false;

    const int slot = place_in(shared.tiles, tile).stage;
    post_work(shared, tile++, [&] {
      CUTE_UNROLL
      for (int i = 0, row = lane; i < kPerLane; ++i, row += 32) {
        *shared.sources.at(row % 8, row / 8, slot) = target[i] < 0 ? -1 : __cvta_generic_to_global(x.at(routing.source(target[i]), 0));
        shared.targets.box(slot)[row] = target[i] < 0 ? -1 : __cvta_generic_to_global(out.at(target[i], 0));
        if (target[i] >= 0) to_row(slot, row, target[i]);
      }
      to_tile(slot);
      return TileHead{expert, origin.n, rows};
    });
    return true;
  }

  CUTE_DEVICE void end() { post_work(shared, tile, [] { return TileHead{-1}; }); }
};

// For weights whose scales lie in a table.
struct Lookup {
  Strided<const uint8_t, 3> table;
  int table_rows;
  Strided<const int, 2> visits;
  int code_blocks;

  struct Place {
    int block, row, window_bytes;
  };

  // Where a visit's codes and its window lie, kept inside their tensors.
  template <class Format>
  CUTE_DEVICE Place place_of(const int* visit) const {
    const uint4 words = __ldcg(reinterpret_cast<const uint4*>(visit + kBlock / 4));
    const int block = min(words.x, code_blocks - 1u), row = min(words.y, table_rows - 1u);
    return {block, row, int(min(max(words.z, 1u), min(Format::kWindowRows, table_rows - row)) * Format::kRowBytes)};
  }
};

}  // namespace cutegen
