// Prefill from a paged KV cache: pages are loaded by TMA, and 8-bit rows can be upcast in shared memory.
#pragma once

#include "cutegen/arch/upcast.cuh"
#include "cutegen/attention/pages.cuh"
#include "cutegen/attention/tma_loads.cuh"

namespace cutegen {

// A KV block is loaded as TMA boxes of `box_keys` keys, none of which crosses a page's end. TMA writes zeros for a page
// that is out of range. An 8-bit atom column lands where the first of its two 16-bit atom columns belongs.
template <int kBlockKeys, class Cached, class Table = PageTable>
struct PagedSource {
  static constexpr int kKeys = kBlockKeys;
  const cute::TmaDescriptor& map;
  const Table& table;
  int box_keys;

  // Returns the pages of the next 32 boxes, one per lane.
  CUTE_DEVICE int find(const Work& work, int key) const {
    return table.from(work.k_row).page_of(work.sequence, key + fresh_lane() * box_keys, min(work.keys, key + kKeys));
  }

  // Returns the slot of a block's first key, which is the same in every lane.
  CUTE_DEVICE int first_slot(const Work& work, int key) const {
    if constexpr (cute::is_same_v<Table, PageTable>) {
      return table.slot_of(key);
    } else {
      return table.from(uniform(work.k_row)).slot_of(key);
    }
  }

  template <class Buffer>
  static constexpr int kAtomColumnStep = sizeof(typename Buffer::Element) / sizeof(Cached);

  template <class Buffer>
  static constexpr int kBytes = cute::ceil_div(Buffer::kRows / kKeys, kAtomColumnStep<Buffer>) * kKeys * 128;

  template <class Buffer>
  CUTE_DEVICE void load(const Work& work, int key, int pages, Buffer& buffer, int stage, uint64_t* barrier) const {
    static_assert(Buffer::kTileBytes == 128 * Buffer::kRows, "a box of one key must start on 128 bytes");
    const int head = uniform(work.kv_head);
    key = uniform(key);
    int slot = first_slot(work, key);
    CUTE_NO_UNROLL
    for (int row = 0, box = 0; row < kKeys; row += box_keys, ++box) {
      if (box == 32) pages = find(work, key + row), box = 0;
      const int page = __shfl_sync(~0u, pages, box);
      if (cute::elect_one_sync()) {
        CUTE_UNROLL
        for (int atom_column = 0; atom_column < Buffer::kRows / kKeys; atom_column += kAtomColumnStep<Buffer>) {
          cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(L2Hint::EVICT_NORMAL),
                                       buffer.box(stage, atom_column * kKeys + row), atom_column * Buffer::kColumns,
                                       head, slot, page);
        }
      }
      slot = slot + box_keys < table.size.slots ? slot + box_keys : 0;
    }
  }
};

// Upcasts eight rows in place, and zeroes those that are not `seen`. Eight lanes take a row. Lanes that load together
// take rows four apart, whose halves lie in different banks.
template <int kRows, class Cached, class Buffer, class Seen>
CUTE_DEVICE void upcast_rows(Buffer& buffer, int stage, int first, Seen seen) {
  using T = typename Buffer::Element;
  constexpr int kAtomColumns = Buffer::kRows / kRows;
  const int lane = lane_index(), own_row = lane / 8 % 2 * 4 + lane / 16;
  const auto place = [&](int pass, int column, int atom_column) {
    return buffer.at(own_row + 2 * pass, column, stage) + (atom_column * kRows + first) * Buffer::kColumns;
  };
  const bool wanted[] = {seen(first + own_row), seen(first + own_row + 2)};
  CUTE_UNROLL
  for (int atom_column = 0; atom_column < kAtomColumns; atom_column += 2) {
    uint2 bytes[4] = {};  // [half of the row][pass]
    const int count = atom_column + 1 < kAtomColumns ? 4 : 2;
    CUTE_UNROLL
    for (int i = 0; i < count; ++i) {
      if (wanted[i % 2]) {
        bytes[i] = *reinterpret_cast<const uint2*>(place(i % 2, i / 2 * 32 + lane % 8 * 4, atom_column));
      }
    }
    __syncwarp();  // the rows have been read before they are overwritten
    CUTE_UNROLL
    for (int i = 0; i < count; ++i) {
      *reinterpret_cast<uint4*>(place(i % 2, lane % 8 * 8, atom_column + i / 2)) = upcast_eight<T, Cached>(bytes[i]);
    }
  }
}

// A warp upcasts its own kWarpRows rows of a tile of e4m3 queries in place.
template <int kTileRows, int kWarpRows, class Buffer>
CUTE_DEVICE void upcast_queries(Buffer& buffer, int stage, int warp) {
  CUTE_UNROLL
  for (int row = 0; row < kWarpRows; row += 8) {
    upcast_rows<kTileRows, cutlass::float_e4m3_t>(buffer, stage, warp * kWarpRows + row, [](int) { return true; });
  }
  __syncwarp();  // every lane's stores come before the warp's loads of Q
}

}  // namespace cutegen
