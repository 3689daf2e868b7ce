// Addressing for a gather or a scatter of rows, at one instruction for each row.
#pragma once

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

// A matrix whose row stride is less than 4 GiB.
template <class T>
struct IndexedRows {
  T* first;
  uint32_t stride_bytes;

  CUTE_DEVICE explicit IndexedRows(Strided<T, 1> rows) : first(rows.data), stride_bytes(rows.stride[0] * sizeof(T)) {}

  CUTE_DEVICE IndexedRows from_column(int column) const {
    IndexedRows moved = *this;
    moved.first += column;
    return moved;
  }

  // Left to itself, the compiler would spend ten instructions on this, or keep every row's product in registers.
  CUTE_DEVICE T* row(int index) const {
    T* address;
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride_bytes), "l"(first));
    return address;
  }
};

// Stores under a predicate. After a branch, the compiler would delay the loads that the store depends on.
CUTE_DEVICE void store_if(void* global, uint4 vector, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(global),
               "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w), "r"(int(wanted))
               : "memory");
}

}  // namespace cutegen
