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
  typename decltype(Storage::tiles)::Cursor at = {};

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

    shared.tiles.wait_empty(at);  // every role has finished the tile that was described here
    CUTE_UNROLL
    for (int i = 0, row = lane; i < kPerLane; ++i, row += 32) {
      *shared.sources.at(row % 8, row / 8, at.stage) = target[i] < 0 ? -1 : __cvta_generic_to_global(x.at(routing.source(target[i]), 0));
      shared.targets.box(at.stage)[row] = target[i] < 0 ? -1 : __cvta_generic_to_global(out.at(target[i], 0));
      if (target[i] >= 0) to_row(at.stage, row, target[i]);
    }
    to_tile(at.stage);
    publish({expert, origin.n, rows});
    return true;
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
    const uint4 words = __ldcg(reinterpret_cast<const uint4*>(visit + kBlock / 4));
    const int block = min(words.x, code_blocks - 1u), row = min(words.y, table_rows - 1u);
    return {block, row, int(min(max(words.z, 1u), min(Format::kWindowRows, table_rows - row)) * Format::kRowBytes)};
  }
};

// kWarps warps run this. Eight lanes copy a row, 128 bytes at a time, and a pass takes 8 rows.
// Columns outside x become zeros; unused rows keep stale data, whose results are never stored.
template <int kWarps, class Storage, class T, class Blocks>
CUTE_DEVICE void load_tokens(Storage& shared, Strided<const T, 2> x, Blocks blocks_of, int k, int lead) {
  using Tokens = decltype(shared.tokens);
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  constexpr int kSpans = kBlock / Tokens::kColumns, kTileM = Tokens::kRows / kSpans, kPasses = kTileM / 8;
  constexpr int kOwnRows = 2 / kWarps, kRowBytes = Tokens::kColumns * sizeof(T);  // in a pass, and in a span
  const int own_column = threadIdx.x % 8 * (16 / sizeof(T)), first_row = threadIdx.x % (32 * kWarps) / 8 * kOwnRows;

  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int described) {
    const BlockRange blocks = blocks_of(described);
    int column = blocks.begin * kBlock + own_column - lead;
    // Far from the edges of x, no column needs a test.
    const auto copy_block = [&](auto at_edge) {
      CUTE_UNROLL
      for (int own = 0; own < kOwnRows; ++own) {
        const uint32_t target = cute::cast_smem_ptr_to_uint(shared.tokens.at(first_row + own, own_column, at.stage));
        const auto& listed = *reinterpret_cast<const Vector<Address, kPasses>*>(shared.sources.at(first_row + own, 0, described));
        Vector<Address, kPasses> rows;
        CUTE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          if ((pass == 1 || pass % 4 == 0) && pass && 8 * pass >= tile.rows) break;
          CUTE_UNROLL
          for (int i = pass; pass % 4 == 0 && i < cute::min(pass + 4, kPasses); ++i) rows.value[i] = listed.value[i];
          const Address row = rows.value[pass];
          const T* source = row.plus<const T>(column);
          CUTE_UNROLL
          for (int span = 0; span < kSpans; ++span) {
            const bool inside = !at_edge || within(column + span * Tokens::kColumns, k) >= 0;
            const uint32_t place = target + (span * kTileM + 8 * pass) * kRowBytes;
            if (at_edge && row.used()) Copy::copy_or_zero(place, inside ? source + span * Tokens::kColumns : x.data, inside);
            if (!at_edge) Copy::copy_if(place, source + span * Tokens::kColumns, row.used());
          }
        }
      }
    };
    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, column += kBlock, at.advance()) {
      shared.stages.wait_empty(at);  // the products are done with the stage's old tokens
      block * kBlock >= lead && (block + 1) * kBlock <= lead + k ? copy_block(cute::false_type{}) : copy_block(cute::true_type{});
      shared.stages.arrive_after_copies(at);
    }
  });
  cp_async_drain();
}

}  // namespace cutegen
