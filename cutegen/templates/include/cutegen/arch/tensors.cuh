// Tensors in global memory, and tiles in shared memory.
#pragma once

#include <cute/tensor.hpp>

// Whether a member lies where the Python plan put it.
#define CUTEGEN_OCCUPIES(Struct, member, offset, bytes) \
  (CUTEGEN_OFFSET_OF(Struct, member) == (offset) && sizeof(Struct::member) == (bytes))
#ifdef __CUDACC_RTC__
#define CUTEGEN_OFFSET_OF(Struct, member) ((size_t)__INTADDR__(&((Struct*)0)->member))
#else
#define CUTEGEN_OFFSET_OF(Struct, member) offsetof(Struct, member)
#endif

namespace cutegen {

// A tensor in global memory. Strides count elements, and offsets are 64-bit.
template <class T, int kRank>
struct Strided {
  T* data;
  int64_t stride[kRank];

  template <class... Index>
  CUTE_DEVICE T* at(Index... index) const {
    static_assert(sizeof...(Index) == kRank);
    int64_t offset = 0;
    int dimension = 0;
    ((offset += index * stride[dimension++]), ...);
    return data + offset;
  }
};

// Hides where a global address came from, so that it is computed once. The compiler would otherwise multiply by the
// strides again at each access, or keep a register for each offset from it.
template <class T>
CUTE_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// A tile in shared memory, in one or more copies (stages). The layout takes (row, column, copy), and the swizzle acts
// on byte offsets.
template <class T, class Swizzle, class Layout>
struct Buffer {
  using Element = T;
  static constexpr int kRows = cute::size<0>(Layout{});
  static constexpr int kColumns = cute::size<1>(Layout{});
  static constexpr int kTileBytes = kRows * kColumns * sizeof(T);

  T data[cute::cosize_v<Layout>];

  CUTE_DEVICE auto tensor() {
    using Flag = cute::smem_ptr_flag_bits<cute::sizeof_bits_v<T>>;
    return cute::make_tensor(cute::make_smem_ptr(data), cute::ComposedLayout<Swizzle, Flag, Layout>{});
  }

  // Returns where TMA reads or writes a box. With a swizzle, `first_row` is a multiple of 8.
  CUTE_DEVICE T* box(int copy, int first_row = 0) {
    return data + first_row * kColumns + copy * int(cute::stride<2>(Layout{}));
  }

  // A swizzle is linear under XOR and a row is one span of it, so the column is applied last. All the addresses that a
  // thread uses in a row then follow from one register.
  CUTE_DEVICE T* at(int row, int column, int copy) {
    if constexpr (Swizzle::num_bits == 0) {
      return box(copy, row) + column;
    } else {
      const uint32_t offset = Swizzle{}(uint32_t(row * kColumns * sizeof(T))) ^ uint32_t(column * sizeof(T));
      return reinterpret_cast<T*>(reinterpret_cast<char*>(box(copy)) + offset);
    }
  }

  // Returns the same address as `at`, in the form that cp_async_with_policy requires.
  CUTE_DEVICE T* at_swizzled_last(int row, int column, int copy) {
    return static_cast<T*>(__cvta_shared_to_generic(Swizzle{}(cute::cast_smem_ptr_to_uint(box(copy, row) + column))));
  }
};

// The launch's dynamic shared memory. With no static shared memory it is aligned for any swizzle.
template <class Storage>
CUTE_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

// Adjacent values that move as one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T value[kCount];
};

}  // namespace cutegen
