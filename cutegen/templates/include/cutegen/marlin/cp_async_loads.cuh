// The scheduler and the weight loader of the Marlin kernel that has stripes and cp.async.
#pragma once

#include "cutegen/marlin/tiles.cuh"
#include "cutegen/sync/stream_k_reduce.cuh"

namespace cutegen {

template <class Storage>
CUTE_DEVICE Part& part_at(Storage& shared, int slot) {
  static_assert(sizeof(Part) == decltype(shared.parts)::kTileBytes);
  return *reinterpret_cast<Part*>(shared.parts.box(slot));
}

// The CTAs that share a tile read the same routing, so either all of them skip it or none.
template <int kTileN, class Writer, class Routing, class Extra>
CUTE_DEVICE void schedule_stripes(Writer writer, const Routing& routing, int n, int band, int k_blocks, int least_blocks, Extra extra) {
  if constexpr (Routing::kOnDevice) wait_for_predecessor();
  const BandedOrder<1, kTileN> order(routing.blocks(), n, band, 1, 0, 1);
  Stripes{order.count(), k_blocks, least_blocks, int(gridDim.x)}.walk(blockIdx.x, [&](int index, const Part& part) {
    writer.describe(routing, order.origin(index), extra, [&](int slot) {
      if (lane_index() == 0) part_at(writer.shared, slot) = part;
    });
  });
  writer.end();
}

// A warp copies the first `bytes`, of at most kMost.
template <int kMost, class Copy>
CUTE_DEVICE void copy_bytes(uint8_t* target, const void* source, int bytes = kMost) {
  const int own = 16 * lane_index();
  CUTE_UNROLL
  for (int first = 0; first < kMost; first += 16 * 32) {
    Copy::copy_if(cute::cast_smem_ptr_to_uint(target) + own + first, static_cast<const char*>(source) + own + first, own + first < bytes);
  }
}

// One warp runs this. Slabs past the last channel are left out; their stale data only meets results that are never
// stored. A block is followed by its window of the table, if there is one.
template <class Format, class Storage>
CUTE_DEVICE void copy_weights(Storage& shared, Strided<const uint8_t, 3> packed, int n, const Lookup& lookup = {}) {
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  constexpr int kSlabs = decltype(shared.weights)::kRows, kWindowBytes = Format::kWindowRows * Format::kRowBytes;
  constexpr int kBlockBytes = decltype(shared.weights)::kColumns - kWindowBytes;
  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int slot) {
    admit_successor();
    const BlockRange blocks = part_at(shared, slot).blocks;
    const int first_slab = tile.channel / kSlab, slabs = min((n - tile.channel + kSlab - 1) / kSlab, kSlabs);
    const uint8_t* first = packed.at(tile.expert, first_slab, 0);
    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      Lookup::Place place{block, 0, kWindowBytes};
      if constexpr (Format::kGroup == 1) place = lookup.place_of<Format>(lookup.visits.at(tile.expert, block));
      shared.stages.wait_empty(at);  // the consumers have read the stage's old weights
      if constexpr (Format::kGroup == 1) copy_bytes<kBlock, Copy>(shared.groups.box(at.stage), lookup.visits.at(tile.expert, block));
      const uint8_t* source = first + place.block * packed.stride[2];
      CUTE_NO_UNROLL
      for (int slab = 0; slab < slabs; ++slab, source += packed.stride[1]) {
        uint8_t* target = shared.weights.box(at.stage, slab);
        copy_bytes<kBlockBytes, Copy>(target, source);
        copy_bytes<kWindowBytes, Copy>(target + kBlockBytes, lookup.table.at(tile.expert, first_slab + slab, place.row), place.window_bytes);
      }
      shared.stages.arrive_after_copies(at);
    }
  });
  cp_async_drain();
}

}  // namespace cutegen
