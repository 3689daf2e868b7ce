// What feeds the Marlin consumers. A scheduler warp runs some tiles ahead and describes each in a small
// ring, so that neither the loaders nor the consumers wait for routing tables.
#pragma once

#include "cutegen/copy.cuh"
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
CUTE_DEVICE void for_each_tile(Storage& shared, Work work) {
  for (typename decltype(shared.tiles)::Cursor at;; at.advance()) {
    shared.tiles.wait_full(at);  // the scheduler has described the tile
    TileHead head = *reinterpret_cast<const TileHead*>(shared.heads.box(at.stage));
    head = {uniform(head.expert), uniform(head.channel), uniform(head.rows)};
    if (head.expert < 0) return;
    wait_for_predecessor();  // this late, so that a dense weight's first tile is described by then
    work(head, at.stage);
    shared.tiles.release(at);
  }
}

// The CTAs of a cluster take the same tiles. `extra(slot, index, row)` adds to a row's description.
template <int kTileN, class Storage, class Routing, class Extra>
CUTE_DEVICE void schedule_tiles(Storage& shared, const Routing& routing, int n, int band, Extra extra) {
  constexpr int kTileM = decltype(shared.targets)::kColumns, kListed = decltype(shared.sources)::kColumns;
  constexpr int kPerLane = (kListed + 31) / 32;
  const int lane = lane_index();
  const unsigned splits = cute::cluster_shape().x, cluster = blockIdx.x / splits, clusters = gridDim.x / splits;
  typename decltype(shared.tiles)::Cursor at;
  const auto publish = [&](TileHead head) {
    if (lane == 0) *reinterpret_cast<TileHead*>(shared.heads.box(at.stage)) = head;
    shared.tiles.arrive(at);
    at.advance();
  };

  if constexpr (Routing::kOnDevice) wait_for_predecessor();
  const BandedOrder<1, kTileN> order(routing.blocks(), n, band, 1, cluster, clusters);
  for (int index = order.first; index < order.count(); index += order.step) {
    const Origin origin = order.origin(index);
    const int expert = routing.expert(origin.m);
    int target[kPerLane], rows = 0;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) target[i] = 32 * i + lane < kTileM ? routing.target(origin.m, 32 * i + lane) : -1;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows = target[i] < 0 ? rows : 32 * i + lane + 1;
    rows = __reduce_max_sync(~0u, rows);
    if (expert < 0 || rows == 0) continue;

    shared.tiles.wait_empty(at);  // every role has finished the tile that was described here
    CUTE_UNROLL
    for (int i = 0, row = lane; i < kPerLane; ++i, row += 32) {
      if (row < kListed) shared.sources.box(at.stage)[row] = target[i] < 0 ? -1 : routing.source(target[i]);
      if (row < kTileM) shared.targets.box(at.stage)[row] = target[i];
      if (target[i] >= 0) extra(at.stage, row, target[i]);
    }
    publish({expert, origin.n, rows});
  }
  shared.tiles.wait_empty(at);
  publish({-1, 0, 0});
}

// Slabs past the last channel are left out; their stale data only meets results that are never stored.
// With kRowBytes, each block is followed by the only row of its slab's table.
template <int kRowBytes = 0, class Storage>
CUTE_DEVICE void load_weights(Storage& shared, Strided<const uint8_t, 3> packed, BlockRange blocks, int n, L2Hint hint,
                              Strided<const uint8_t, 3> table = {}) {
  constexpr int kSlabs = decltype(shared.weights)::kRows, kBytes = decltype(shared.weights)::kColumns;
  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int) {
    admit_successor();
    const int slabs = min((n - tile.channel + kSlab - 1) / kSlab, kSlabs);
    const uint8_t* source = packed.at(tile.expert, tile.channel / kSlab, blocks.begin);
    at.repeat(blocks.end - blocks.begin, [&] {
      shared.stages.wait_empty(at);  // the consumers have read the stage's old weights
      if (cute::elect_one_sync()) {
        uint64_t* full = shared.stages.expect_tma(at, (kSlabs - slabs) * kBytes);
        CUTE_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          uint8_t* target = shared.weights.box(at.stage, slab);
          if (slab < slabs) bulk_load(target, source + slab * packed.stride[1], kBytes - kRowBytes, full, hint);
          if (slab < slabs && kRowBytes) {
            const uint8_t* row = table.at(tile.expert, tile.channel / kSlab + slab, 0);
            bulk_load(target + kBytes - kRowBytes, row, kRowBytes, full, L2Hint::EVICT_NORMAL);
          }
        }
      }
      __syncwarp();
      source += packed.stride[2];
      at.advance();
    });
  });
}

struct Lookup {
  Strided<const uint8_t, 3> table;
  int table_rows;
  Strided<const int, 2> visits;
  int code_blocks;
};

// The same where columns look their groups up: a stage takes a visit's block, window and columns' groups.
// Each lane reads one of the next 32 visits, and starts its copies when its turn comes.
template <class Format, class Storage>
CUTE_DEVICE void load_visits(Storage& shared, Strided<const uint8_t, 3> packed, const Lookup& lookup, BlockRange blocks,
                             int n, L2Hint hint) {
  constexpr int kSlabs = decltype(shared.weights)::kRows, kBytes = decltype(shared.weights)::kColumns;
  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int) {
    admit_successor();
    const int first_slab = tile.channel / kSlab, slabs = min((n - tile.channel + kSlab - 1) / kSlab, kSlabs);
    for (int first = blocks.begin; first < blocks.end; first += 32) {
      const int* visit = lookup.visits.at(tile.expert, min(first + lane_index(), blocks.end - 1));
      const uint4 place = *reinterpret_cast<const uint4*>(visit + kBlock / 4);
      const int block = min(place.x, lookup.code_blocks - 1u), row = min(place.y, lookup.table_rows - 1u);
      const int window_bytes = min(max(place.z, 1u), min(Format::kWindowRows, lookup.table_rows - row)) * Format::kRowBytes;
      CUTE_NO_UNROLL
      for (int turn = 0; turn < min(blocks.end - first, 32); ++turn, at.advance()) {
        shared.stages.wait_empty(at);  // the consumers have read the stage's old weights
        if (lane_index() == turn) {
          uint64_t* full = shared.stages.expect_tma(at, kSlabs * kBytes - slabs * (Format::kScaleOffset + window_bytes));
          bulk_load(shared.groups.box(at.stage), visit, kBlock, full, L2Hint::EVICT_NORMAL);
          CUTE_NO_UNROLL
          for (int slab = 0; slab < slabs; ++slab) {
            uint8_t* target = shared.weights.box(at.stage, slab);
            bulk_load(target, packed.at(tile.expert, first_slab + slab, block), Format::kScaleOffset, full, hint);
            bulk_load(target + Format::kScaleOffset, lookup.table.at(tile.expert, first_slab + slab, row), window_bytes, full, hint);
          }
        }
        __syncwarp();
      }
    }
  });
}

// Two warps run this. A thread copies 16 bytes of a row's 128 columns, and a pass takes 16 rows.
// Columns outside x become zeros; unused rows keep stale data, whose results are never stored.
template <class Storage, class T>
CUTE_DEVICE void load_tokens(Storage& shared, Strided<const T, 2> x, BlockRange blocks, int k, int lead) {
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
