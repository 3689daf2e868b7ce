// Prefill from a paged cache: pages come by TMA, and 8-bit ones are widened where they land.
#pragma once

#include "cutegen/attention_loaders.cuh"
#include "cutegen/pages.cuh"
#include "cutegen/widen.cuh"

namespace cutegen {

// A block is boxes of `box_keys` keys, none of which crosses a page's end. TMA gives zeros for a page that
// is out of range. A panel of 8-bit columns lands where the first of its two 16-bit panels belongs.
template <int kBlockKeys, class Cached>
struct PagedSource {
  static constexpr int kKeys = kBlockKeys;
  const cute::TmaDescriptor& map;
  const PageTable& table;
  int box_keys;

  // The pages of the next 32 boxes, one for each lane.
  CUTE_DEVICE int find(const Work& work, int key) const {
    return table.page_of(work.sequence, key + fresh_lane() * box_keys, min(work.keys, key + kKeys));
  }

  template <class Buffer>
  static constexpr int kPanelStep = sizeof(typename Buffer::Element) / sizeof(Cached);

  template <class Buffer>
  static constexpr int kBytes = cute::ceil_div(Buffer::kRows / kKeys, kPanelStep<Buffer>) * kKeys * 128;

  template <class Buffer>
  CUTE_DEVICE void load(const Work& work, int key, int pages, Buffer& buffer, int stage, uint64_t* barrier) const {
    static_assert(Buffer::kTileBytes == 128 * Buffer::kRows, "a box of one key must start on 128 bytes");
    const int head = uniform(work.kv_head);
    key = uniform(key);
    CUTE_NO_UNROLL
    for (int row = 0, box = 0; row < kKeys; row += box_keys, ++box) {
      if (box == 32) pages = find(work, key + row), box = 0;
      const int page = __shfl_sync(~0u, pages, box);
      if (cute::elect_one_sync()) {
        CUTE_UNROLL
        for (int panel = 0; panel < Buffer::kRows / kKeys; panel += kPanelStep<Buffer>) {
          cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(L2Hint::EVICT_NORMAL), buffer.box(stage, panel * kKeys + row),
                                       panel * Buffer::kColumns, head, table.slot_of(key + row), page);
        }
      }
    }
  }
};

// One warp widens a block in place, and zeroes the keys that are not `seen`. Eight lanes take a row of a panel.
template <int kKeys, class Cached, class Buffer, class Seen>
CUTE_DEVICE void widen_block(Buffer& buffer, int stage, Seen seen) {
  using T = typename Buffer::Element;
  constexpr int kPanels = Buffer::kRows / kKeys, kPanel = kKeys * Buffer::kColumns, kRowsAtOnce = 2;
  const int lane = fresh_lane(), upper = lane / 4 % 2;
  const auto widened = [](uint32_t low, uint32_t high) -> uint4 {
    return {widen<T, Cached, 0, 1>(low), widen<T, Cached, 2, 3>(low), widen<T, Cached, 0, 1>(high), widen<T, Cached, 2, 3>(high)};
  };
  CUTE_NO_UNROLL
  for (int first = lane / 8; first < kKeys; first += 4 * kRowsAtOnce) {
    CUTE_UNROLL
    for (int panel = 0; panel < kPanels; panel += 2) {
      uint4 bytes[kRowsAtOnce] = {};
      CUTE_UNROLL
      for (int i = 0, key = first; i < kRowsAtOnce; ++i, key += 4) {
        if (seen(key)) bytes[i] = *reinterpret_cast<const uint4*>(buffer.at(key, lane % 8 * 8, stage) + panel * kPanel);
      }
      __syncwarp();  // the rows have been read before they are overwritten
      if (panel + upper >= kPanels) continue;
      CUTE_UNROLL
      for (int i = 0, key = first; i < kRowsAtOnce; ++i, key += 4) {
        // The lanes of the upper panel write their second vector first, which is in other banks.
        const uint4 own = upper ? uint4{bytes[i].z, bytes[i].w, bytes[i].x, bytes[i].y} : bytes[i];
        const auto target = [&](int vector) {
          return reinterpret_cast<uint4*>(buffer.at(key, (lane % 4 * 2 + vector) * 8, stage) + (panel + upper) * kPanel);
        };
        *target(upper) = widened(own.x, own.y), *target(1 - upper) = widened(own.z, own.w);
      }
    }
  }
  cutlass::arch::fence_view_async_shared();  // wgmma will see these stores
}

// One warp runs this, for the keys, the values or both.
template <int kKeys, class Cached, bool kForKeys, bool kForValues, class Storage, class Walk>
CUTE_DEVICE void widen_blocks(Storage& shared, Walk walk) {
  typename decltype(shared.keys)::Cursor at;  // in both rings
  follow_tiles(shared, [&](const Work& work) {
    follow_blocks<kKeys>(work, walk, [&](int first, bool) {
      if constexpr (kForKeys) {
        shared.k_landed[at.stage].wait(at.phase(), "k_landed");
        widen_block<kKeys, Cached>(shared.k, at.stage, [](int) { return true; });
        shared.keys.arrive(at);
      }
      if constexpr (kForValues) {
        shared.v_landed[at.stage].wait(at.phase(), "v_landed");
        widen_block<kKeys, Cached>(shared.v, at.stage, [&](int key) { return walk.seen(work, first, key); });
        shared.values.arrive(at);
      }
      at.advance();
    });
  });
}

// Requests a block that is yet to be widened. It lands on a barrier of its own.
template <class Source, class Ring, class Buffer, class Barrier>
CUTE_DEVICE void load_narrow_block(const Source& source, const Work& work, int key, Ring& ring, typename Ring::Cursor at,
                                   Buffer& buffer, Barrier* landed) {
  const int found = source.find(work, key);
  ring.wait_empty(at);  // every warpgroup has multiplied by the earlier block
  if (cute::elect_one_sync()) landed[at.stage].expect_bytes(Source::template kBytes<Buffer>);
  source.load(work, key, found, buffer, at.stage, &landed[at.stage].word);
}

template <class Storage, class Source, class Walk>
CUTE_DEVICE void load_narrow_values(Storage& shared, Source source, Walk walk) {
  typename decltype(shared.values)::Cursor at;
  follow_tiles(shared, [&](const Work& work) {
    follow_blocks<Source::kKeys>(work, walk, [&](int key, bool) {
      load_narrow_block(source, work, key, shared.values, at, shared.v, shared.v_landed);
      at.advance();
    });
  });
}

}  // namespace cutegen
