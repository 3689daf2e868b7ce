// Where a paged cache keeps a sequence's keys.
#pragma once

#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/ranges.cuh"
#include "cutegen/arch/tensors.cuh"

namespace cutegen {

CUTE_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" :: "l"(global)); }
CUTE_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" :: "l"(global)); }

struct PageTable {
  Strided<const int, 2> entries;  // [sequence, page]
  int shift;                      // a page has 2^shift slots

  // Entries past a sequence's `keys` are not read, and give -1. Any other may be out of range too.
  CUTE_DEVICE int page_of(int sequence, int key, int keys) const { return key < keys ? *entries.at(sequence, key >> shift) : -1; }

  // A warp asks for the entries of some keys, or for the first 1,024 of them.
  CUTE_DEVICE void prefetch_entries(int sequence, Span keys) const {
    const int page = (keys.begin >> shift) + 32 * lane_index();
    if (keys.size() > 0 && page <= (keys.end - 1) >> shift) prefetch(entries.at(sequence, page));
  }

  CUTE_DEVICE int slot_of(int key) const { return key & (1 << shift) - 1; }
};

// A slot's row of one head, from that of the pool's first. The host sees to it that the strides of pages and slots
// fit 32 bits in bytes.
template <class T>
CUTE_DEVICE const T* pool_row(const T* head, const int64_t* strides, uint32_t page, uint32_t slot) {
  const uint32_t page_bytes = strides[0] * sizeof(T), slot_bytes = strides[1] * sizeof(T);
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(head) + uint64_t(slot) * slot_bytes + uint64_t(page) * page_bytes);
}

// Prefill's scheduler reads the lengths 32 at a time. With this, only the first of those reads waits for memory.
CUTE_DEVICE void prefetch_lengths(const Sequences& queries, const Sequences& keys, int size) {
  CUTE_NO_UNROLL
  for (int sequence = 8 * lane_index(); sequence < size; sequence += 8 * 32) {
    prefetch(keys.bounds + sequence * keys.stride);
    if (queries.bounds) prefetch(queries.bounds + sequence * queries.stride);
  }
}

}  // namespace cutegen
