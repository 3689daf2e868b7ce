// The page table of a paged KV cache.
#pragma once

#include "cutegen/arch/pdl.cuh"
#include "cutegen/arch/tensors.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/page_size.cuh"
#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

CUTE_DEVICE void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
CUTE_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

struct PageTable {
  Strided<const int, 2> entries;  // [sequence, page]
  PageSize size;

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

// Returns one head's row in a page and slot, given that head's row in the pool's first slot. The host checks that the
// page and slot strides, in bytes, fit in 32 bits.
template <class T>
CUTE_DEVICE const T* pool_row(const T* head, const int64_t* strides, uint32_t page, uint32_t slot) {
  const uint32_t page_bytes = strides[0] * sizeof(T), slot_bytes = strides[1] * sizeof(T);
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
