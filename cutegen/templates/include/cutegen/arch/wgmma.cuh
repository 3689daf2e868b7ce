// wgmma over operands that lie in panels or in registers, and turns at the tensor cores.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cutlass/arch/barrier.h>

#include "cutegen/arch/warp.cuh"
#include "cutegen/arch/tensors.cuh"

namespace cutegen {

// A buffer whose stages are panels of kRows rows, as (row, column, stage).
template <int kRows, class T, class Swizzle, class Stages>
CUTE_DEVICE auto k_major(Buffer<T, Swizzle, Stages>& buffer) {
  using namespace cute;
  constexpr int kAllRows = size<0>(Stages{}), kSpan = size<1>(Stages{}), kStages = size<2>(Stages{});
  using Panels = Layout<Shape<Int<kRows>, Shape<Int<kSpan>, Int<kAllRows / kRows>>, Int<kStages>>,
                        Stride<Int<kSpan>, Stride<_1, Int<kRows * kSpan>>, Int<kAllRows * kSpan>>>;
  return make_tensor(make_smem_ptr(buffer.data), ComposedLayout<Swizzle, smem_ptr_flag_bits<sizeof_bits_v<T>>, Panels>{});
}

// The same as (column, row, stage), for a product that sums over the rows.
template <int kRows, class Buffer>
CUTE_DEVICE auto n_major(Buffer& buffer) {
  const auto rows_first = k_major<kRows>(buffer);
  return cute::make_tensor(rows_first.data(), cute::select<1, 0, 2>(rows_first.layout()));
}

// A warp's 16 rows as the register operand of kSteps wgmmas.
template <class T, int kSteps>
struct Fragments {
  decltype(cute::make_tensor<uint32_t>(cute::Shape<cute::_4, cute::Int<kSteps>>{})) words;

  CUTE_DEVICE auto operand() { return cute::recast<T>(words); }

  template <int kPanelRows, class Buffer>
  CUTE_DEVICE void load(Buffer& buffer, int first_row, int stage) {
    constexpr int kHalf = 16 / sizeof(T), kPanelSteps = Buffer::kColumns / (2 * kHalf);
    CUTE_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      const T* row = buffer.at(first_row + lane_index() % 16, (k % kPanelSteps * 2 | lane_index() / 16) * kHalf, stage);
      row += k / kPanelSteps * kPanelRows * Buffer::kColumns;
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words(0, k), words(1, k),
                                    words(2, k), words(3, k));
    }
  }
};

// Starts sums = left x right^T, or adds that to them.
template <class Mma, class Left, class Right, class Sums>
CUTE_DEVICE void start_product(Mma mma, const Left& left, const Right& right, Sums& sums, bool add) {
  using cute::_;
  if (add) {
    cute::warpgroup_fence_operand(sums);  // earlier writes to them stay ahead of the wgmmas
  } else {
    CUTE_UNROLL
    for (int i = 0; i < cute::size(sums); ++i) asm volatile("" : "=f"(sums(i)));  // their old values need no registers
  }
  cute::warpgroup_arrive();
  mma.accumulate_ = add ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
  CUTE_UNROLL
  for (int k = 0; k < cute::size<1>(right); ++k) {
    mma.call(left(_, k), right(_, k), sums);
    mma.accumulate_ = cute::GMMA::ScaleOut::One;
  }
  cute::warpgroup_commit_batch();
}

// Waits for all products but the last kLater.
template <int kLater, class Sums>
CUTE_DEVICE void finish_product(Sums& sums) {
  cute::warpgroup_wait<kLater>();
  cute::warpgroup_fence_operand(sums);  // later reads of them stay behind the wait
}

// Warpgroups pass a turn around, each waiting at a named barrier of its own.
template <int kWarpgroups>
struct Turns {
  static constexpr int kThreads = 2 * 128;  // the warpgroup that waits, and the one that passes

  CUTE_DEVICE static void begin(int warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass(warpgroup);
  }

  CUTE_DEVICE static void wait(int warpgroup) { cutlass::arch::NamedBarrier::sync(kThreads, warpgroup); }

  CUTE_DEVICE static void pass(int warpgroup) {
    cutlass::arch::NamedBarrier::arrive(kThreads, warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1);
  }
};

}  // namespace cutegen
