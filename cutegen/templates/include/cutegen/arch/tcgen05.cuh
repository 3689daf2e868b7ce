// sm100's tcgen05 instructions, through CUTLASS's atoms: MMAs, loads and stores of tensor memory (TMEM), and the TMA
// loads of a CTA pair. All are asynchronous. sync/tensor_memory.cuh has what orders them.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/copy_sm100_tma.hpp>

#include "cutegen/arch/tma.cuh"
#include "cutegen/arch/warp.cuh"

namespace cutegen {

// The copies of a tile in TMEM, as the Python plan placed them. An address is lane * 65536 + column.
template <int kFirstColumn, int kColumnCount, int kCopyCount, int kCopyStride>
struct TmemBuffer {
  static constexpr int kColumns = kColumnCount, kCopies = kCopyCount;

  // `base` is the allocation's address for an MMA, and warp_lanes of it for a load or a store.
  CUTE_DEVICE static uint32_t at(uint32_t base, int copy = 0, int column = 0) {
    return base + kFirstColumn + copy * kCopyStride + column;
  }
};

// A warp reaches only the 32 lanes from 32 * (warp % 4) on. Each of its threads has one lane, which is an MMA's row.
CUTE_DEVICE uint32_t warp_lanes(uint32_t base, int warp) { return base + (warp % 4 * 32 << 16); }

namespace tcgen05 {

template <int kColumns>
struct CopyAtoms;
template <>
struct CopyAtoms<8> {
  using Load = cute::SM100_TMEM_LOAD_32dp32b8x;
  using Store = cute::SM100_TMEM_STORE_32dp32b8x;
};
template <>
struct CopyAtoms<16> {
  using Load = cute::SM100_TMEM_LOAD_32dp32b16x;
  using Store = cute::SM100_TMEM_STORE_32dp32b16x;
};
template <>
struct CopyAtoms<32> {
  using Load = cute::SM100_TMEM_LOAD_32dp32b32x;
  using Store = cute::SM100_TMEM_STORE_32dp32b32x;
};

template <int... kColumn>
CUTE_DEVICE void load(uint32_t address, uint32_t* words, cute::int_sequence<kColumn...>) {
  CopyAtoms<sizeof...(kColumn)>::Load::copy(address, words[kColumn]...);
}

template <int... kColumn>
CUTE_DEVICE void store(uint32_t address, const uint32_t* words, cute::int_sequence<kColumn...>) {
  CopyAtoms<sizeof...(kColumn)>::Store::copy(words[kColumn]..., address);
}

}  // namespace tcgen05

// Starts loading kColumns (8, 16 or 32) of the thread's lane. A whole warp calls this and the three below.
template <int kColumns, class Word>
CUTE_DEVICE void tmem_load(uint32_t address, Word* words) {
  static_assert(sizeof(Word) == 4);
  tcgen05::load(address, reinterpret_cast<uint32_t*>(words), cute::make_int_sequence<kColumns>{});
}

// Waits for all the thread's loads. `words` are their targets, whose reads must stay behind the wait.
template <int kColumns, class Word>
CUTE_DEVICE void wait_tmem_loads(Word* words) {
  cutlass::arch::fence_view_async_tmem_load();
  CUTE_UNROLL
  for (int i = 0; i < kColumns; ++i) asm volatile("" : "+r"(reinterpret_cast<uint32_t*>(words)[i]));
}

template <int kColumns, class Word>
CUTE_DEVICE void tmem_store(uint32_t address, const Word* words) {
  static_assert(sizeof(Word) == 4);
  tcgen05::store(address, reinterpret_cast<const uint32_t*>(words), cute::make_int_sequence<kColumns>{});
}

CUTE_DEVICE void wait_tmem_stores() { cutlass::arch::fence_view_async_tmem_store(); }

// The descriptor of an MMA's operand in shared memory.
struct SmemOperand {
  cute::UMMA::SmemDescriptor descriptor;

  // Moves the start address: by 32 bytes for the next K step in a swizzle span, or by whole groups of 8 rows.
  CUTE_DEVICE SmemOperand advanced(int bytes) const {
    SmemOperand moved = *this;
    moved.descriptor.lo += bytes >> 4;
    return moved;
  }
};

namespace tcgen05 {

template <cute::UMMA::Major kMajor, class View, class T, class Swizzle, class Stages>
CUTE_DEVICE SmemOperand describe(Buffer<T, Swizzle, Stages>& buffer, int stage) {
  using Swizzled = cute::ComposedLayout<Swizzle, cute::smem_ptr_flag_bits<cute::sizeof_bits_v<T>>, View>;
  const auto first =
      cute::UMMA::make_umma_desc<kMajor>(cute::make_tensor(cute::make_smem_ptr(buffer.data), Swizzled{}));
  return SmemOperand{first}.advanced(stage * Buffer<T, Swizzle, Stages>::kTileBytes);
}

}  // namespace tcgen05

// Describes the first K step of a stage whose rows are the MMA's M or N, and whose columns are its K.
template <class Buffer>
CUTE_DEVICE SmemOperand k_major_operand(Buffer& buffer, int stage) {
  using namespace cute;
  using Step = Int<32 / sizeof(typename Buffer::Element)>;
  using View = Layout<Shape<Int<Buffer::kRows>, Step>, Stride<Int<Buffer::kColumns>, _1>>;
  return tcgen05::describe<UMMA::Major::K, View>(buffer, stage);
}

// Describes the first K step of a stage that holds swizzle atom columns of kRows rows, one below the other. The rows
// are the MMA's K, and the columns of all the atoms are its N.
template <int kRows, class Buffer>
CUTE_DEVICE SmemOperand n_major_operand(Buffer& buffer, int stage) {
  using namespace cute;
  using Span = Int<Buffer::kColumns>;
  using Step = Int<32 / sizeof(typename Buffer::Element)>;
  using View =
      Layout<Shape<Shape<Span, Int<Buffer::kRows / kRows>>, Step>, Stride<Stride<_1, Int<kRows * Span::value>>, Span>>;
  return tcgen05::describe<UMMA::Major::MN, View>(buffer, stage);
}

// An MMA of 128 rows for each of kCtas, kN columns and 32 bytes of K, with fp32 accumulators in TMEM. A whole warp
// calls `issue`, and the atom elects a thread. In a pair only the first CTA does; each CTA holds its own 128 rows of A
// and of the accumulators, and half of B's kN rows.
template <class T, int kN, int kCtas = 1, cute::UMMA::Major kMajorB = cute::UMMA::Major::K>
struct Umma {
  static constexpr int kM = 128 * kCtas, kStepBytes = 32;
  static constexpr auto kMajorA = cute::UMMA::Major::K;

  // Issues acc = a x b^T, or with `add`, acc += a x b^T.
  CUTE_DEVICE static void issue(uint32_t acc, SmemOperand a, SmemOperand b, bool add) {
    using namespace cute;
    if constexpr (sizeof(T) == 1) {
      using Atom = conditional_t<kCtas == 1, SM100_MMA_F8F6F4_SS, SM100_MMA_F8F6F4_2x1SM_SS>;
      Atom::fma(a.descriptor, b.descriptor, acc, add, instruction());
    } else {
      static_assert(kCtas == 1);
      SM100_MMA_F16BF16_SS<T, T, float, kM, kN, kMajorA, kMajorB>::fma(a.descriptor, b.descriptor, acc, add,
                                                                       instruction());
    }
  }

  // Takes A from TMEM, where a column holds two 16-bit values, so that a K step is 8 columns.
  CUTE_DEVICE static void issue(uint32_t acc, uint32_t a, SmemOperand b, bool add) {
    static_assert(sizeof(T) == 2 && kCtas == 1);
    cute::SM100_MMA_F16BF16_TS<T, T, float, kM, kN, kMajorA, kMajorB>::fma(a, b.descriptor, acc, add, instruction());
  }

 private:
  CUTE_DEVICE static uint64_t instruction() {
    return cute::UMMA::make_runtime_instr_desc<T, T, float, kM, kN, kMajorA, kMajorB>();
  }
};

// Works like tma_load_box. In a pair, the bytes count on the first CTA's barrier, whichever CTA loads them.
template <int kCtas, class... Matrix>
CUTE_DEVICE void tma_load_operand(const cute::TmaDescriptor& map, int row, int column, void* target, uint64_t* barrier,
                                  L2Hint hint, Matrix... matrix) {
  if constexpr (kCtas == 1) {
    tma_load_box(map, row, column, target, barrier, hint, matrix...);
  } else {
    cute::SM100_TMA_2SM_LOAD::copy(&map, barrier, uint64_t(hint), target, column, row, matrix...);
  }
}

}  // namespace cutegen
