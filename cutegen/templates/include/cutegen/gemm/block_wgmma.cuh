// One K block's wgmmas in the FP8 blockwise GEMMs.
#pragma once

#include "cutegen/arch/tma.cuh"
#include "cutegen/gemm/block_scales.cuh"

namespace cutegen {

// Issues partial = left x right^T over one K block. FP8 wgmma accumulates with only about 14 bits, so each block starts
// from zero and the caller promotes it to fp32.
template <class Mma, class Left, class Right, class Partial>
CUTE_DEVICE void issue_block(Mma mma, const Left& left, const Right& right, Partial& partial) {
  using cute::_;
  auto accumulator = cute::group_modes<0, 3>(partial);
  cute::warpgroup_fence_operand(partial);  // earlier reads of it stay ahead of the wgmmas
  cute::warpgroup_arrive();
  mma.accumulate_ = cute::GMMA::ScaleOut::Zero;
  CUTE_UNROLL
  for (int k = 0; k < cute::size<1>(right); ++k) {
    mma.call(left(_, k), right(_, k), accumulator);
    mma.accumulate_ = cute::GMMA::ScaleOut::One;
  }
  cute::warpgroup_commit_batch();
}

// Issues one K block for operands given as descriptors, which spares the compiler a tiled MMA for each width.
template <class Atom, int kCount, int... i>
CUTE_DEVICE void issue_block(cute::GMMA::DescriptorIterator left, cute::GMMA::DescriptorIterator right,
                             float (&partial)[kCount], cute::int_sequence<i...>) {
  CUTE_UNROLL
  for (float& value : partial) asm volatile("" : "=f"(value));  // their old values need no registers
  cute::warpgroup_arrive();
  CUTE_UNROLL
  for (int k = 0; k < kBlock; k += 32) {
    Atom::fma(left[k / 16], right[k / 16], partial[i]..., k ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
  }
  cute::warpgroup_commit_batch();
}

template <class Partial>
CUTE_DEVICE void wait_block(Partial& partial) {
  cute::warpgroup_wait<0>();
  cute::warpgroup_fence_operand(partial);  // later reads of it stay behind the wait
}

// Waits for a K block's wgmmas. The last kLater blocks may stay in flight.
template <int kLater, int kCount>
CUTE_DEVICE void wait_block(float (&partial)[kCount]) {
  cute::warpgroup_wait<kLater>();
  CUTE_UNROLL
  for (float& value : partial) cute::warpgroup_fence_operand(value);
}

}  // namespace cutegen
