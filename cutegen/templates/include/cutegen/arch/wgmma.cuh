// wgmma on operands in shared memory or in registers, and the ping-pong barriers between warpgroups.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/copy_sm75.hpp>

#include "cutegen/arch/tensors.cuh"
#include "cutegen/arch/warp.cuh"

namespace cutegen {

// Views a buffer whose stages are swizzle atom columns of kRows rows as a (row, column, stage) tensor.
template <int kRows, class T, class Swizzle, class Stages>
CUTE_DEVICE auto k_major(Buffer<T, Swizzle, Stages>& buffer) {
  using namespace cute;
  constexpr int kAllRows = size<0>(Stages{}), kSpan = size<1>(Stages{}), kStages = size<2>(Stages{});
  using AtomColumns = Layout<Shape<Int<kRows>, Shape<Int<kSpan>, Int<kAllRows / kRows>>, Int<kStages>>,
                             Stride<Int<kSpan>, Stride<_1, Int<kRows * kSpan>>, Int<kAllRows * kSpan>>>;
  return make_tensor(make_smem_ptr(buffer.data),
                     ComposedLayout<Swizzle, smem_ptr_flag_bits<sizeof_bits_v<T>>, AtomColumns>{});
}

// Views such a buffer as (column, row, stage), for a GEMM that reduces over its rows.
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

  template <int kStageRows, class Buffer>
  CUTE_DEVICE void load(Buffer& buffer, int first_row, int stage) {
    constexpr int kHalf = 16 / sizeof(T), kAtomSteps = Buffer::kColumns / (2 * kHalf);
    CUTE_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      const T* row = buffer.at(first_row + lane_index() % 16, (k % kAtomSteps * 2 | lane_index() / 16) * kHalf, stage);
      row += k / kAtomSteps * kStageRows * Buffer::kColumns;
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words(0, k), words(1, k),
                                    words(2, k), words(3, k));
    }
  }
};

// Issues acc = left x right^T, or with `add`, acc += left x right^T.
template <class Mma, class Left, class Right, class Accumulators>
CUTE_DEVICE void issue_wgmma(Mma mma, const Left& left, const Right& right, Accumulators& acc, bool add) {
  using cute::_;
  if (add) {
    cute::warpgroup_fence_operand(acc);  // earlier writes to them stay ahead of the wgmmas
  } else {
    CUTE_UNROLL
    for (int i = 0; i < cute::size(acc); ++i) asm volatile("" : "=f"(acc(i)));  // their old values need no registers
  }
  cute::warpgroup_arrive();
  mma.accumulate_ = add ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
  CUTE_UNROLL
  for (int k = 0; k < cute::size<1>(right); ++k) {
    mma.call(left(_, k), right(_, k), acc);
    mma.accumulate_ = cute::GMMA::ScaleOut::One;
  }
  cute::warpgroup_commit_batch();
}

// Waits for all wgmma groups but the last kLater.
template <int kLater, class Accumulators>
CUTE_DEVICE void wait_wgmma(Accumulators& acc) {
  cute::warpgroup_wait<kLater>();
  cute::warpgroup_fence_operand(acc);  // later reads of them stay behind the wait
}

// Ping-pong scheduling: the warpgroups take turns to issue their GEMMs, each waiting on its own named barrier.
template <int kWarpgroups>
struct PingPong {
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
