// What the blockwise GEMM's wgmma schedules share: the loaders, and one K block's products.
#pragma once

#include "cutegen/gemm/block_scales.cuh"
#include "cutegen/arch/tma.cuh"

namespace cutegen {

// One thread runs this. With multicast, the cluster's CTAs share their tile of B.
//
// TMA is slow to fill rows past the edge with zeros, so the last tile of A has a box of its own that
// ends there. The stage's other rows keep stale data, which only meets results that are never stored.
template <class Storage, class Order>
CUTE_DEVICE void load_tiles(Storage& shared, const Order& order, BlockRange blocks, int m,
                            const cute::TmaDescriptor& a, const cute::TmaDescriptor& a_tail,
                            const cute::TmaDescriptor& b) {
  constexpr int kTokens = decltype(shared.a)::kRows;
  const int ctas = decltype(shared.stages)::kMulticast ? cute::cluster_shape().x : 1;
  // Weights that are read only once should not push anything else out of L2.
  const L2Hint b_hint = order.rows == 1 ? L2Hint::EVICT_FIRST : L2Hint::EVICT_NORMAL;
  cute::prefetch_tma_descriptor(&b);
  typename decltype(shared.stages)::Cursor at;
  for (int index = order.first; index < order.count(); index += order.step) {
    const Origin origin = order.origin(index);
    const int absent = min(max(origin.m + kTokens - m, 0), kTokens);
    const cute::TmaDescriptor& tokens = absent ? a_tail : a;
    if (index == order.first) {
      cute::prefetch_tma_descriptor(&tokens);
      wait_for_predecessor();
      admit_successor();
    }
    int k = blocks.begin * kBlock;
    at.begin_run();
    at.repeat(blocks.end - blocks.begin, [&] {
      shared.stages.wait_empty(at);  // every consumer that this load writes to has left the stage
      uint64_t* full = shared.stages.expect_tma(at, absent * kBlock);
      tma_load(b, origin.n, k, shared.b, at.stage, full, b_hint, ctas);
      if (absent < kTokens) tma_load(tokens, origin.m, k, shared.a, at.stage, full);
      k += kBlock;
      at.advance();
    });
  }
  shared.stages.drain(at, ctas);
}

// Every instruction of a loader delays the consumers on the same scheduler, hence wide copies where they fit.
CUTE_DEVICE bool in_runs(const Strided<const float, 2>& a_scale) {
  return a_scale.stride[0] == 1 && a_scale.stride[1] % 4 == 0 && reinterpret_cast<uint64_t>(a_scale.data) % 16 == 0;
}

// One warp runs this. It takes any strides, so no layout of the scales needs a pass of its own.
template <class Storage, class Order>
CUTE_DEVICE void load_scales(Storage& shared, const Order& order, BlockRange blocks,
                             Strided<const float, 2> a_scale, Strided<const float, 2> b_scale,
                             int m, int n) {
  const auto copy_all = [&](auto run) {
    typename decltype(shared.stages)::Cursor at;
    for (int index = order.first; index < order.count(); index += order.step) {
      TileScales<decltype(run)::value, Storage> scales(shared, a_scale, b_scale, order.origin(index), blocks.begin, m, n);
      if (index == order.first) wait_for_predecessor();
      scales.copy(at, blocks.end - blocks.begin);
    }
  };
  decltype(shared.a_scale)::kRows > 32 && in_runs(a_scale) ? copy_all(cute::_4{}) : copy_all(cute::_1{});
  cp_async_drain();
}

// Starts partial = left x right^T over one K block. FP8 wgmma keeps only about 14 bits of a running
// sum, so each block starts from zero and the caller adds the blocks up in fp32.
template <class Mma, class Left, class Right, class Partial>
CUTE_DEVICE void start_block(Mma mma, const Left& left, const Right& right, Partial& partial) {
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

// The same for operands given as descriptors, which spares the compiler a tiled MMA for each width.
template <class Atom, int kCount, int... i>
CUTE_DEVICE void start_block(cute::GMMA::DescriptorIterator left, cute::GMMA::DescriptorIterator right, float (&partial)[kCount],
                                cute::int_sequence<i...>) {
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
CUTE_DEVICE void finish_block(Partial& partial) {
  cute::warpgroup_wait<0>();
  cute::warpgroup_fence_operand(partial);  // later reads of it stay behind the wait
}

// kLater blocks may stay in flight.
template <int kLater, int kCount>
CUTE_DEVICE void finish_block(float (&partial)[kCount]) {
  cute::warpgroup_wait<kLater>();
  CUTE_UNROLL
  for (float& value : partial) cute::warpgroup_fence_operand(value);
}

}  // namespace cutegen
