// The warps that bring Q, K and V into shared memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cutegen/attention/work.cuh"
#include "cutegen/arch/tma.cuh"

namespace cutegen {

// A stage holds kRows rows as panels of one swizzle span each, one panel after the other.
template <int kRows, class Buffer>
CUTE_DEVICE void load_panels(const cute::TmaDescriptor& map, int outer, int row, int head, Buffer& buffer,
                             int stage, uint64_t* barrier, L2Hint hint) {
  CUTE_UNROLL
  for (int panel = 0; panel < Buffer::kRows / kRows; ++panel) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(hint), buffer.box(stage, panel * kRows),
                                 panel * Buffer::kColumns, head, row, outer);
  }
}

// K or V as one tensor. A whole warp calls a source's `find` ahead of its wait for a stage, and then `load`.
template <int kBlockKeys>
struct ContiguousSource {
  static constexpr int kKeys = kBlockKeys;
  const cute::TmaDescriptor& map;

  CUTE_DEVICE int find(const Work& work, int key) const { return work.k_row + key; }

  template <class Buffer>
  CUTE_DEVICE void load(const Work& work, int, int row, Buffer& buffer, int stage, uint64_t* barrier) const {
    if (cute::elect_one_sync()) load_panels<kKeys>(map, work.outer, row, work.kv_head, buffer, stage, barrier, L2Hint::EVICT_NORMAL);
  }
};

// Requests a block of keys that the consumers take as it lands.
template <class Storage, class Source, class Cursor>
CUTE_DEVICE void load_keys(Storage& shared, const Source& source, const Work& work, int key, Cursor at) {
  const int found = source.find(work, key);
  shared.keys.wait_empty(at);  // every warpgroup has its scores from the earlier keys
  if (cute::elect_one_sync()) shared.keys.expect_tma(at);
  source.load(work, key, found, shared.k, at.stage, &shared.keys.full[at.stage].word);
}

// Claims tiles, and loads their queries and keys. A tile is claimed only as the last keys of the one
// before are requested, since a tile claimed early is one that an idle CTA cannot take.
//
// Without kQueriesFirst, Q's place is free only when a tile ends, so the next one's first keys go ahead.
template <int kTileRows, int kBlockKeys, bool kQueriesFirst, class Storage, class Scheduler, class Walk, class LoadKeys>
CUTE_DEVICE void load_queries_and_keys(Storage& shared, Scheduler scheduler, const cute::TmaDescriptor& q,
                                       Walk walk, LoadKeys load_keys) {
  using Queries = decltype(shared.q);
  typename decltype(shared.keys)::Cursor key_at;

  for (int tile = 0, index = blockIdx.x;; ++tile) {
    const auto tile_at = place_in(shared.tiles, tile);
    shared.tiles.wait_empty(tile_at);  // every role has finished with the tile that stood here
    Work& work = work_at<Work>(shared, tile_at.stage);
    scheduler.describe(uniform(index), work);
    shared.tiles.arrive(tile_at);
    if (work.is_end()) return scheduler.counter.retire(gridDim.x);

    const auto load_queries = [&] {
      const auto query_at = place_in(shared.queries, tile);
      shared.queries.wait_empty(query_at);  // the consumers have read the earlier queries for the last time
      if (cute::elect_one_sync()) {
        const int absent_rows = kTileRows - scheduler.batch.tile_tokens * scheduler.pack_heads;
        uint64_t* full = shared.queries.expect_tma(query_at, absent_rows * (Queries::kTileBytes / kTileRows));
        load_panels<kTileRows>(q, work.outer, work.q_row, work.head, shared.q, query_at.stage, full, L2Hint::EVICT_FIRST);
      }
    };
    if constexpr (kQueriesFirst) {
      load_queries();
    } else if (cute::elect_one_sync()) {
      CUTE_UNROLL
      for (int panel = 0; panel < Queries::kRows / kTileRows; ++panel) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&q, panel * Queries::kColumns, work.head, work.q_row, work.outer);
      }
    }
    bool queries_due = !kQueriesFirst;
    follow_blocks<kBlockKeys>(work, walk, [&](int key, bool last) {
      if (last) index = scheduler.counter.claim(gridDim.x);
      load_keys(work, key, key_at);
      key_at.advance();
      if (queries_due) load_queries();
      queries_due = false;
    });
  }
}

// Zeroes a key's row in each panel. A swizzle stays within a row, and the lanes start in different banks.
template <int kKeys, class Buffer>
CUTE_DEVICE void zero_key(Buffer& buffer, int stage, int key) {
  constexpr int kVectors = Buffer::kTileBytes / Buffer::kRows / 16;
  CUTE_NO_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    CUTE_UNROLL
    for (int first = 0; first < Buffer::kRows; first += kKeys) {
      reinterpret_cast<uint4*>(buffer.box(stage, first + key))[unsigned(i + key) % kVectors] = {};
    }
  }
}

// Keys past the sequence's end, or hidden from the whole tile, may hold a NaN that would survive its zero
// weight. A block with such keys lands on a barrier of its own, and is handed over once they are zeroed.
template <class Storage, class Source, class Walk>
CUTE_DEVICE void load_values(Storage& shared, Source source, Walk walk) {
  constexpr int kKeys = Source::kKeys;
  typename decltype(shared.values)::Cursor at;
  int landings = 0;
  follow_tiles<Work>(shared, [&](const Work& work) {
    follow_blocks<kKeys>(work, walk, [&](int first, bool) {
      const int found = source.find(work, first);
      uint32_t unseen = 0;  // bit i is key 32 i + lane
      CUTE_UNROLL
      for (int i = 0, key = lane_index(); 32 * i < kKeys; ++i, key += 32) {
        unseen |= (key < kKeys && !walk.seen(work, first, key)) << i;
      }
      const bool whole = __all_sync(~0u, unseen == 0);
      shared.values.wait_empty(at);  // the earlier values have been read
      if (cute::elect_one_sync()) {
        constexpr int kBytes = decltype(shared.v)::kTileBytes;
        shared.values.expect_tma(at, whole ? 0 : kBytes);
        if (!whole) shared.landed[0].expect_bytes(kBytes);
      }
      source.load(work, first, found, shared.v, at.stage, &(whole ? shared.values.full[at.stage] : shared.landed[0]).word);
      if (!whole) {
        shared.landed[0].wait(landings++ % 2, "landed");
        for (; unseen; unseen &= unseen - 1) zero_key<kKeys>(shared.v, at.stage, 32 * (__ffs(unseen) - 1) + lane_index());
        proxy_fence();  // wgmma will see the zeros
      }
      __syncwarp();
      shared.values.arrive(at);
      at.advance();
    });
  });
}

// FP8 wgmma cannot transpose an operand, so kWarps warps turn each block of V into [columns, keys].
//
// They also permute every 16 keys to 0 1 8 9, 2 3 10 11, and so on. That is the order in which a thread
// holds its scores, so the probabilities become wgmma's register operand with no shuffle.
template <int kWarps, class Storage, class Walk>
CUTE_DEVICE void transpose_values(Storage& shared, int warp, Walk walk) {
  constexpr int kKeys = decltype(shared.v)::kRows, kColumns = decltype(shared.v)::kColumns;
  typename decltype(shared.values)::Cursor at;  // in both rings
  follow_tiles<Work>(shared, [&](const Work& work) {
    follow_blocks<kKeys>(work, walk, [&](int, bool) {
      const int lane = fresh_lane();
      // ldmatrix gives a lane two adjacent columns. The upper lanes take the odd one first, which spreads the
      // rows of each stmatrix over all banks.
      const uint32_t one = lane < 16 ? 0x6420 : 0x7531, other = one ^ 0x1111;
      const int own_column = lane % 8 * 2 + ((lane / 4 ^ lane / 8) & 1);
      shared.values.wait_full(at);       // the block has landed
      shared.transposed.wait_empty(at);  // every warpgroup has multiplied by the earlier one
      CUTE_NO_UNROLL
      for (int key = 32 * warp; key < kKeys; key += 32 * kWarps) {
        auto* target = shared.v_transposed.at(own_column, key | lane / 16 * 16, at.stage);
        CUTE_UNROLL
        for (int column = 0; column < kColumns; column += 16) {
          uint32_t a, b, c, d;
          cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<cute::uint128_t*>(shared.v.at(key + lane, column, at.stage)), a, b, c, d);
          cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, one), __byte_perm(a, b, other), __byte_perm(c, d, one),
                                        __byte_perm(c, d, other), *reinterpret_cast<cute::uint128_t*>(target + column * kKeys));
        }
      }
      proxy_fence();  // wgmma will see these stores, and TMA will not overtake these loads
      shared.transposed.arrive(at);
      shared.values.release(at);
      at.advance();
    });
  });
}

}  // namespace cutegen
