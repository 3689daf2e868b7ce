// The tile descriptors of the Marlin kernels. A scheduler warp runs some tiles ahead and describes each in the work
// queue, so that neither the producers nor the consumers wait for routing tables.
#pragma once

#include "cutegen/moe/routing.cuh"
#include "cutegen/scheduler/tile_order.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

constexpr int kSubTileChannels = 64;  // a packed block has so many channels, and kBlock columns

struct alignas(16) TileHead {
  int expert;   // -1 after the last tile
  int channel;  // the tile's first output channel
  int rows;     // the number of rows up to the last that is in use

  CUTE_DEVICE bool is_end() const { return uniform(expert) < 0; }
};

// The global address of a row of x or of out. The scheduler computes it once for all of a tile's K blocks.
struct Address {
  int64_t bits;  // -1 for no row

  CUTE_DEVICE bool used() const { return bits >= 0; }

  template <class T>
  CUTE_DEVICE T* plus(int count) const {
    return static_cast<T*>(__cvta_global_to_generic(bits + count * int64_t(sizeof(T))));
  }
};

template <class Buffer>
CUTE_DEVICE Address* addresses(Buffer& buffer, int slot) {
  return reinterpret_cast<Address*>(buffer.box(slot));
}

// The scales of a weight that keeps them in a separate table, as act-order does.
struct ScaleTable {
  Strided<const uint8_t, 3> table;
  int table_rows;
  Strided<const int, 2> visits;
  int code_blocks;

  struct Place {
    int block, row, window_bytes;
  };

  // Returns where an act-order K step's codes and its window of the table lie, clamped to their tensors.
  template <class Format>
  CUTE_DEVICE Place place_of(const int* k_step) const {
    const uint4 words = __ldcg(reinterpret_cast<const uint4*>(k_step + kBlock / 4));
    const int block = min(words.x, code_blocks - 1u), row = min(words.y, table_rows - 1u);
    return {block, row, int(min(max(words.z, 1u), min(Format::kWindowRows, table_rows - row)) * Format::kRowBytes)};
  }
};

}  // namespace cutegen
