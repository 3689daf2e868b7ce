// The scheduler and the weight loader of the Marlin kernel that has clusters and bulk copies.
//
// `only_x_pending` says that an earlier step of the same call makes x, and admitted its successor after its own wait. So
// the routing and the weights are ready, and load at once. Another thread's launch may have come in between.
#pragma once

#include "cutegen/arch/tma.cuh"
#include "cutegen/marlin/tiles.cuh"

namespace cutegen {

// The CTAs of a cluster take the same tiles. With a counter, CTAs claim theirs, since experts' rows are uneven.
template <int kTileN, class Writer, class Routing, class Extra>
CUTE_DEVICE void schedule_tiles(Writer writer, const Routing& routing, int n, int k_blocks, int band, TileCounter counter,
                                bool only_x_pending, Extra extra) {
  const unsigned splits = cute::cluster_shape().x, cluster = blockIdx.x / splits, clusters = gridDim.x / splits;
  if (Routing::kOnDevice && !only_x_pending) wait_for_predecessor();
  const BandedOrder<1, kTileN> order(routing.blocks(), n, band, 1, cluster, clusters);
  const bool claims = counter.words && order.count() > order.step;
  const bool brief = k_blocks <= kClaimLead / 2;  // a tile leaves no time to wait for a claim
  int phase = 0;
  for (int index = order.first; index < order.count();) {
    const bool ahead = claims && brief && index != order.first;
    const int next = ahead ? counter.claim(clusters) : index + order.step;
    const bool described = writer.describe(routing, order.origin(index), extra, [](int) {});
    if (claims) wait_for_predecessor();  // it may be using the stream's counters
    if (claims && described) writer.shared.ending[0].wait(phase++ % 2, "ending");  // the weight loader is near the tile's end
    index = uniform(claims && !ahead ? counter.claim(clusters) : next);
  }
  writer.end();
  wait_for_predecessor();  // even with no tile, this kernel must end after it
  if (claims) counter.retire(clusters);
}

// Whether the weight loader is at the block where the next tile is due.
CUTE_DEVICE bool next_is_due(BlockRange blocks, int block) { return block == max(blocks.end - kClaimLead, blocks.begin); }

// Slabs past the last channel are left out; their stale data only meets results that are never stored.
// With kRowBytes, each block is followed by the only row of its slab's table.
template <int kRowBytes = 0, class Storage>
CUTE_DEVICE void load_weights(Storage& shared, Strided<const uint8_t, 3> packed, BlockRange blocks, int n, L2Hint hint,
                              bool only_x_pending, Strided<const uint8_t, 3> table = {}) {
  constexpr int kSlabs = decltype(shared.weights)::kRows, kBytes = decltype(shared.weights)::kColumns;
  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int) {
    admit_successor();
    const int slabs = min((n - tile.channel + kSlab - 1) / kSlab, kSlabs);
    const uint8_t* source = packed.at(tile.expert, tile.channel / kSlab, blocks.begin);
    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, source += packed.stride[2], at.advance()) {
      shared.stages.wait_empty(at);  // the consumers have read the stage's old weights
      if (cute::elect_one_sync()) {
        if (next_is_due(blocks, block)) shared.ending[0].arrive();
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
    }
  }, only_x_pending);
}

// The same where columns look their groups up: a stage takes a visit's block, window and columns' groups.
// Each lane reads one of the next 32 visits, and starts its copies when its turn comes.
template <class Format, class Storage>
CUTE_DEVICE void load_visits(Storage& shared, Strided<const uint8_t, 3> packed, const Lookup& lookup, BlockRange blocks,
                             int n, L2Hint hint, bool only_x_pending) {
  constexpr int kSlabs = decltype(shared.weights)::kRows, kBytes = decltype(shared.weights)::kColumns;
  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int) {
    admit_successor();
    const int first_slab = tile.channel / kSlab, slabs = min((n - tile.channel + kSlab - 1) / kSlab, kSlabs);
    for (int first = blocks.begin; first < blocks.end; first += 32) {
      const int* visit = lookup.visits.at(tile.expert, min(first + lane_index(), blocks.end - 1));
      const auto [block, row, window_bytes] = lookup.place_of<Format>(visit);
      CUTE_NO_UNROLL
      for (int turn = 0; turn < min(blocks.end - first, 32); ++turn, at.advance()) {
        shared.stages.wait_empty(at);  // the consumers have read the stage's old weights
        if (lane_index() == turn) {
          if (next_is_due(blocks, first + turn)) shared.ending[0].arrive();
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
  }, only_x_pending);
}

}  // namespace cutegen
