// Loads of Q, K and V by cp.async, in which all of a CTA's threads take part. Absent data is not read and becomes
// zeros: rows past a sequence's end, pages out of range, and columns past the head dim.
#pragma once

#include "cutegen/arch/upcast.cuh"
#include "cutegen/attention/pages.cuh"
#include "cutegen/attention/work.cuh"

namespace cutegen {

// Copies kRows rows into a stage that is stored as swizzle atom columns. A pass covers as many rows as there are
// threads for, and each thread copies 16 bytes of each atom column.
template <int kRows, int kThreads, bool kPrefetch, class Buffer>
struct TileCopy {
  using T = typename Buffer::Element;
  static constexpr int kVector = 16 / sizeof(T), kRowThreads = Buffer::kColumns / kVector,
                       kPassRows = kThreads / kRowThreads;
  static constexpr int kBlockRows = kRows;
  static_assert(kPassRows % 8 == 0 && (kRows % kPassRows == 0 || kRows < kPassRows));

  CUTE_DEVICE static int own_row() { return threadIdx.x / kRowThreads; }
  CUTE_DEVICE static int own_column() { return threadIdx.x % kRowThreads * kVector; }

  // For each of the thread's rows in order, `find(row, source)` sets `source` to the thread's column in that row and
  // returns whether the row exists.
  template <class Find>
  CUTE_DEVICE static void run(Buffer& buffer, int stage, int columns, Find find) {
    if (kRows < kPassRows && own_row() >= kRows) return;
    const uint32_t first = cute::cast_smem_ptr_to_uint(buffer.at(own_row(), own_column(), stage));
    CUTE_UNROLL
    for (int row = 0; row < kRows; row += kPassRows) {
      const T* source;
      const bool there = find(row + own_row(), source);
      CUTE_UNROLL
      for (int atom_column = 0; atom_column < Buffer::kRows / kRows; ++atom_column) {
        const uint32_t target = first + (atom_column * kRows + row) * Buffer::kColumns * sizeof(T);
        const int left = columns - atom_column * Buffer::kColumns - own_column();
        if constexpr (sizeof(T) == 1) {  // a head may end halfway through a vector
          CpAsync<16, kPrefetch>::copy(target, source + atom_column * Buffer::kColumns,
                                       there ? clamped(left, 0, 16) : 0);
        } else {
          CpAsync<16, kPrefetch>::copy_or_zero(target, source + atom_column * Buffer::kColumns, there && left > 0);
        }
      }
    }
  }
};

template <class Copy, class Buffer, class T>
CUTE_DEVICE void copy_queries(Buffer& buffer, const Strided<const T, 4>& q, int columns, const Work& work,
                              GqaPack pack) {
  const T* first = q.at(work.outer, work.q_row, work.head, 0) + Copy::own_column();
  Copy::run(buffer, 0, columns, [&](int row, const T*& source) {
    source = first + pack.token_of(row) * q.stride[1] + pack.head_of(row) * q.stride[2];
    return pack.token_of(row) < work.tokens;
  });
}

// Loads e4m3 queries and stores them upcast, in the places where copy_queries puts 16-bit ones. cp.async cannot
// convert, so they pass through registers, and all the loads go out before the first store.
template <class Copy, class Buffer, class Byte>
CUTE_DEVICE void load_upcast_queries(Buffer& buffer, const Strided<const Byte, 4>& q, int columns, const Work& work,
                                     GqaPack pack) {
  using T = typename Copy::T;
  constexpr int kPasses = Copy::kBlockRows / Copy::kPassRows, kAtomColumns = Buffer::kRows / Copy::kBlockRows;
  static_assert(kPasses > 0);
  const Byte* first = q.at(work.outer, work.q_row, work.head, 0) + Copy::own_column();
  const int tokens = work.tokens;
  uint2 bytes[kPasses][kAtomColumns] = {};
  CUTE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * Copy::kPassRows + Copy::own_row();
    const Byte* source = first + pack.token_of(row) * q.stride[1] + pack.head_of(row) * q.stride[2];
    CUTE_UNROLL
    for (int atom_column = 0; atom_column < kAtomColumns; ++atom_column) {
      if (pack.token_of(row) < tokens && atom_column * Buffer::kColumns + Copy::own_column() < columns) {
        bytes[pass][atom_column] = *reinterpret_cast<const uint2*>(source + atom_column * Buffer::kColumns);
      }
    }
  }
  T* target = buffer.at(Copy::own_row(), Copy::own_column(), 0);
  CUTE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    CUTE_UNROLL
    for (int atom_column = 0; atom_column < kAtomColumns; ++atom_column) {
      const int row = atom_column * Copy::kBlockRows + pass * Copy::kPassRows;
      *reinterpret_cast<uint4*>(target + row * Buffer::kColumns) = upcast_eight<T, Byte>(bytes[pass][atom_column]);
    }
  }
}

// K or V as one contiguous tensor. Call `open` before a tile's copies. `copy` zeroes the keys that are not `wanted`.
template <class Copy>
struct ContiguousRows {
  using T = typename Copy::T;
  const Strided<const T, 4>& tensor;
  int columns;
  const T* first;

  CUTE_DEVICE void open(const Work& work) {
    first = tensor.at(work.outer, work.k_row + Copy::own_row(), work.kv_head, 0) + Copy::own_column();
  }

  template <class Buffer, class Wanted>
  CUTE_DEVICE void copy(Buffer& buffer, int stage, const Work& work, int key, Wanted wanted) const {
    const T* next = first + key * tensor.stride[1];
    const int rows = work.keys - key;
    Copy::run(buffer, stage, columns, [&](int row, const T*& source) {
      source = next, next += Copy::kPassRows * tensor.stride[1];
      return row < rows && wanted(row);
    });
  }
};

// K or V in a paged cache, with the interface of ContiguousRows.
template <class Copy, class Table = PageTable>
struct PagedRows {
  using T = typename Copy::T;
  const Strided<const T, 4>& tensor;
  int columns;
  const Table& table;
  unsigned pages;

  CUTE_DEVICE void open(const Work&) const {}

  template <class Buffer, class Wanted>
  CUTE_DEVICE void copy(Buffer& buffer, int stage, const Work& work, int key, Wanted wanted) const {
    // A lane finds the page and the slot of one of its warp's rows.
    constexpr int kWarpRows = 32 / Copy::kRowThreads;
    static_assert(cute::ceil_div(Copy::kBlockRows, Copy::kPassRows) * kWarpRows <= 32);
    const unsigned lane = fresh_lane();
    const int looked_up = lane / kWarpRows * Copy::kPassRows + threadIdx.x / 32 * kWarpRows + lane % kWarpRows;
    const auto& own = table.from(work.k_row);
    const int found = own.page_of(work.sequence, key + looked_up, min(work.keys, key + Copy::kBlockRows));
    const int found_slot = own.slot_of(key + looked_up);
    const T* head = tensor.at(0, 0, work.kv_head, 0) + Copy::own_column();
    int finder = lane / Copy::kRowThreads;
    Copy::run(buffer, stage, columns, [&](int row, const T*& source) {
      const unsigned page = __shfl_sync(~0u, found, finder);
      // Blocks of 128 keys leave no register for `found_slot`, so there each row divides for itself.
      const unsigned slot = Copy::kBlockRows < 128 ? __shfl_sync(~0u, found_slot, finder) : own.slot_of(key + row);
      finder += kWarpRows;
      source = pool_row<Table>(head, tensor.stride, page, slot);
      return page < pages && wanted(row);
    });
  }
};

}  // namespace cutegen
