// Marlin's tiles, and gathering their tokens. A scheduler warp runs some tiles ahead and describes each in a small
// ring, so that neither the loaders nor the consumers wait for routing tables.
#pragma once

#include "cutegen/pipeline.cuh"
#include "cutegen/routing.cuh"
#include "cutegen/tile_order.cuh"

namespace cutegen {

constexpr int kSlab = 64, kBlock = 128;  // the channels and columns of a packed block

struct alignas(16) TileHead {
  int expert;   // -1 after the last tile
  int channel;  // the first
  int rows;     // up to the last that is in use
};

// Calls `work(head, slot)` for each of the CTA's tiles. A whole warp calls this.
template <class Storage, class Work>
CUTE_DEVICE void for_each_tile(Storage& shared, Work work, bool inputs_ready = false) {
  for (typename decltype(shared.tiles)::Cursor at;; at.advance()) {
    shared.tiles.wait_full(at);  // the scheduler has described the tile
    TileHead head = *reinterpret_cast<const TileHead*>(shared.heads.box(at.stage));
    head = {uniform(head.expert), uniform(head.channel), uniform(head.rows)};
    if (head.expert < 0) return;
    if (!inputs_ready) wait_for_predecessor();  // this late, so that a dense weight's first tile is described by then
    work(head, at.stage);
    shared.tiles.release(at);
  }
}

// The scheduler's end of that ring.
template <class Storage>
struct TileWriter {
  static constexpr int kTileM = decltype(Storage::targets)::kColumns, kListed = decltype(Storage::sources)::kColumns;
  static constexpr int kPerLane = (kListed + 31) / 32;

  Storage& shared;
  typename decltype(Storage::tiles)::Cursor at = {};

  // Skips a tile with no expert or no row. `to_row(slot, index, row)` and `to_tile(slot)` add to the description.
  template <class Routing, class ToRow, class ToTile>
  CUTE_DEVICE void describe(const Routing& routing, Origin origin, ToRow to_row, ToTile to_tile) {
    const int lane = lane_index(), expert = routing.expert(origin.m);
    int target[kPerLane], rows = 0;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) target[i] = 32 * i + lane < kTileM ? routing.target(origin.m, 32 * i + lane) : -1;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows = target[i] < 0 ? rows : 32 * i + lane + 1;
    rows = __reduce_max_sync(~0u, rows);
    if (expert < 0 || rows == 0) return;

    shared.tiles.wait_empty(at);  // every role has finished the tile that was described here
    CUTE_UNROLL
    for (int i = 0, row = lane; i < kPerLane; ++i, row += 32) {
      if (row < kListed) shared.sources.box(at.stage)[row] = target[i] < 0 ? -1 : routing.source(target[i]);
      if (row < kTileM) shared.targets.box(at.stage)[row] = target[i];
      if (target[i] >= 0) to_row(at.stage, row, target[i]);
    }
    to_tile(at.stage);
    publish({expert, origin.n, rows});
  }

  CUTE_DEVICE void end() {
    shared.tiles.wait_empty(at);
    publish({-1, 0, 0});
  }

  CUTE_DEVICE void publish(TileHead head) {
    if (lane_index() == 0) *reinterpret_cast<TileHead*>(shared.heads.box(at.stage)) = head;
    shared.tiles.arrive(at);
    at.advance();
  }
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
    const uint4 words = *reinterpret_cast<const uint4*>(visit + kBlock / 4);
    const int block = min(words.x, code_blocks - 1u), row = min(words.y, table_rows - 1u);
    return {block, row, int(min(max(words.z, 1u), min(Format::kWindowRows, table_rows - row)) * Format::kRowBytes)};
  }
};

// Two warps run this. A thread copies 16 bytes of a row's 128 columns, and a pass takes 16 rows.
// Columns outside x become zeros; unused rows keep stale data, whose results are never stored.
template <class Storage, class T, class Blocks>
CUTE_DEVICE void load_tokens(Storage& shared, Strided<const T, 2> x, Blocks blocks_of, int k, int lead) {
  using Tokens = decltype(shared.tokens);
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  constexpr int kPasses = decltype(shared.sources)::kColumns / 16, kPassesAtOnce = kPasses < 4 ? kPasses : 4;
  constexpr int kPassBytes = 16 * Tokens::kColumns * sizeof(T);
  static_assert(kPasses % kPassesAtOnce == 0);
  const uint32_t row_bytes = x.stride[0] * sizeof(T);  // the host sees to it that this fits
  constexpr int kVector = 16 / sizeof(T), kRowThreads = kBlock / kVector, kOwnRows = 16 * kRowThreads / 64;
  const int chunk = threadIdx.x % kRowThreads, first_row = threadIdx.x % 64 / kRowThreads * kOwnRows;
  uint32_t slot[kOwnRows];
  CUTE_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    slot[i] = cute::cast_smem_ptr_to_uint(shared.tokens.at(chunk / 8 * (Tokens::kRows / 2) + first_row + i, chunk % 8 * kVector, 0));
  }

  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int described) {
    const BlockRange blocks = blocks_of(described);
    int column = blocks.begin * kBlock + chunk * kVector - lead;
    at.repeat(blocks.end - blocks.begin, [&] {
      const bool inside = within(column, k) >= 0;
      const auto* source = reinterpret_cast<const char*>(x.data + (inside ? column : 0));
      shared.stages.wait_empty(at);  // the wgmmas are done with the stage's old tokens
      const auto* listed = reinterpret_cast<const Vector<int, kOwnRows>*>(shared.sources.box(described) + first_row);
      CUTE_UNROLL
      for (int first = 0; first < kPasses; first += kPassesAtOnce) {
        if (first * 16 >= tile.rows) break;
        Vector<int, kOwnRows> rows[kPassesAtOnce];
        CUTE_UNROLL
        for (int pass = 0; pass < kPassesAtOnce; ++pass) rows[pass] = listed[16 / kOwnRows * (first + pass)];
        CUTE_UNROLL
        for (int i = 0; i < kOwnRows * kPassesAtOnce; ++i) {
          const int row = rows[i / kOwnRows].value[i % kOwnRows];
          const uint32_t target = slot[i % kOwnRows] + at.stage * Tokens::kTileBytes + (first + i / kOwnRows) * kPassBytes;
          if (row >= 0) Copy::copy_or_zero(target, source + uint64_t(uint32_t(row)) * row_bytes, inside);
        }
      }
      shared.stages.arrive_after_copies(at);
      column += kBlock;
      at.advance();
    });
  });
  cp_async_drain();
}

}  // namespace cutegen
