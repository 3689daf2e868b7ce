// The page table of a paged KV cache.
#pragma once

#include "cutegen/arch/pdl.cuh"
#include "cutegen/arch/prefetch.cuh"
#include "cutegen/arch/tensors.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/page_size.cuh"
#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

struct PageTable {
  using PageBytes = uint32_t;  // the host checks that the page stride fits

  Strided<const int, 2> entries;  // [sequence, page]
  PageSize size;

  // Returns the table as one sequence reads it. Here every sequence starts at its first slot.
  CUTE_DEVICE const PageTable& from(int) const { return *this; }
  CUTE_DEVICE int slot_of(int key) const { return size.slot_of(key); }

  // Returns a key's page, which may be out of range. Entries past a sequence's `keys` are not read, and give -1.
  CUTE_DEVICE int page_of(int sequence, int key, int keys) const {
    return key < keys ? *entries.at(sequence, size.index_of(key)) : -1;
  }

  // A warp prefetches the entries of some keys, up to 1,024 entries.
  CUTE_DEVICE void prefetch_entries(int sequence, Span keys) const {
    const int page = size.index_of(keys.begin) + 32 * lane_index();
    if (keys.size() > 0 && page <= size.index_of(keys.end - 1)) prefetch_to_l1(entries.at(sequence, page));
  }
};

// The page table of trimmed sequences, whose keys start `origin` slots into their pages. In a cache without pages, a
// sequence has one page of 2^30 slots. `entries` may then be null, and sequence i has page i.
struct TrimmedPageTable {
  using PageBytes = uint64_t;

  Strided<const int, 2> entries;
  PageSize size;
  int origin = 0;

  CUTE_DEVICE TrimmedPageTable from(int first_slot) const { return {entries, size, first_slot}; }
  CUTE_DEVICE int slot_of(int key) const { return size.slot_of(origin + key); }

  CUTE_DEVICE int page_of(int sequence, int key, int keys) const {
    const int page = key < keys ? sequence : -1;
    return key < keys && entries.data ? *entries.at(sequence, size.index_of(origin + key)) : page;
  }

  CUTE_DEVICE void prefetch_entries(int sequence, Span keys) const {
    if (entries.data) PageTable{entries, size}.prefetch_entries(sequence, {origin + keys.begin, origin + keys.end});
  }
};

// Returns one head's row in a page and slot, given that head's row in the pool's first slot. The host checks that the
// slot stride, in bytes, fits in 32 bits.
template <class Table, class T>
CUTE_DEVICE const T* pool_row(const T* head, const int64_t* strides, uint32_t page, uint32_t slot) {
  const typename Table::PageBytes page_bytes = strides[0] * sizeof(T);
  const uint32_t slot_bytes = strides[1] * sizeof(T);
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(head) + uint64_t(slot) * slot_bytes +
                                    uint64_t(page) * page_bytes);
}

// Prefetches the sequence lengths. The prefill scheduler reads them 32 at a time, and then only its first read waits.
CUTE_DEVICE void prefetch_lengths(const Sequences& queries, const Sequences& keys, int size) {
  CUTE_NO_UNROLL
  for (int sequence = 8 * lane_index(); sequence < size; sequence += 8 * 32) {
    prefetch_to_l1(keys.bounds + sequence * keys.stride);
    if (queries.bounds) prefetch_to_l1(queries.bounds + sequence * queries.stride);
  }
}

}  // namespace cutegen
