// Prefill from a paged cache: pages come by TMA, and 8-bit ones are widened where they land.
#pragma once

#include "cutegen/attention/tma_loads.cuh"
#include "cutegen/attention/pages.cuh"
#include "cutegen/arch/upcast.cuh"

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

// Widens eight keys in place, or zeroes those that are not `seen`. Eight lanes take a row. Those that load
// together take rows four apart, whose halves lie in different banks.
template <int kKeys, class Cached, class Buffer, class Seen>
CUTE_DEVICE void widen_keys(Buffer& buffer, int stage, int first, Seen seen) {
  using T = typename Buffer::Element;
  constexpr int kPanels = Buffer::kRows / kKeys;
  const int lane = lane_index(), own_row = lane / 8 % 2 * 4 + lane / 16;
  const auto place = [&](int pass, int column, int panel) {
    return buffer.at(own_row + 2 * pass, column, stage) + (panel * kKeys + first) * Buffer::kColumns;
  };
  const bool wanted[] = {seen(first + own_row), seen(first + own_row + 2)};
  CUTE_UNROLL
  for (int panel = 0; panel < kPanels; panel += 2) {
    uint2 bytes[4] = {};  // [half of the row][pass]
    const int count = panel + 1 < kPanels ? 4 : 2;
    CUTE_UNROLL
    for (int i = 0; i < count; ++i) {
      if (wanted[i % 2]) bytes[i] = *reinterpret_cast<const uint2*>(place(i % 2, i / 2 * 32 + lane % 8 * 4, panel));
    }
    __syncwarp();  // the rows have been read before they are overwritten
    CUTE_UNROLL
    for (int i = 0; i < count; ++i) {
      *reinterpret_cast<uint4*>(place(i % 2, lane % 8 * 8, panel + i / 2)) = {
          widen<T, Cached, 0, 1>(bytes[i].x), widen<T, Cached, 2, 3>(bytes[i].x),
          widen<T, Cached, 0, 1>(bytes[i].y), widen<T, Cached, 2, 3>(bytes[i].y)};
    }
  }
}

// kWarps warps run this for K, and as many for V.
template <int kKeys, class Cached, int kWarps, bool kValues, class Storage, class Ring, class Buffer, class Barrier, class Walk>
CUTE_DEVICE void widen_blocks(Storage& shared, Ring& ring, Buffer& buffer, Barrier* landed, int warp, Walk walk) {
  typename Ring::Cursor at;
  follow_tiles<Work>(shared, [&](const Work& work) {
    follow_blocks<kKeys>(work, walk, [&](int block_key, bool) {
      landed[at.stage].wait(at.phase(), kValues ? "v_landed" : "k_landed");
      CUTE_NO_UNROLL
      for (int first = 8 * warp; first < kKeys; first += 8 * kWarps) {
        widen_keys<kKeys, Cached>(buffer, at.stage, first, [&](int key) { return !kValues || walk.seen(work, block_key, key); });
      }
      proxy_fence();  // wgmma will see these stores
      ring.arrive(at);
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
  follow_tiles<Work>(shared, [&](const Work& work) {
    follow_blocks<Source::kKeys>(work, walk, [&](int key, bool) {
      load_narrow_block(source, work, key, shared.values, at, shared.v, shared.v_landed);
      at.advance();
    });
  });
}

}  // namespace cutegen
