// What the blockwise GEMM schedules share: the loaders, one K block's wgmmas, the addends.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cutegen/convert.cuh"
#include "cutegen/copy.cuh"
#include "cutegen/pipeline.cuh"
#include "cutegen/tile_order.cuh"

namespace cutegen {

constexpr int kBlock = 128;  // the side of a scale block, and the depth of a stage

// One thread runs this. kCtasA and kCtasB say how many CTAs share a tile of each operand.
template <int kCtasA, int kCtasB, class Storage, class Order>
CUTE_DEVICE void load_tiles(Storage& shared, const Order& order, BlockRange blocks,
                            const cute::TmaDescriptor& a, const cute::TmaDescriptor& b) {
  // Weights that are read only once should not push anything else out of L2.
  const L2Hint b_hint = order.rows == 1 ? L2Hint::EVICT_FIRST : L2Hint::EVICT_NORMAL;
  cute::prefetch_tma_descriptor(&a);
  cute::prefetch_tma_descriptor(&b);
  typename decltype(shared.stages)::Cursor at;
  Origin origin = order.origin(order.first);
  wait_for_predecessor();
  admit_successor();
  for (int index = order.first; index < order.count(); origin = order.origin(index)) {
    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      shared.stages.wait_empty(at);  // every consumer that this load writes to has left the stage
      uint64_t* full = shared.stages.expect_tma(at);
      tma_load<kCtasB>(b, origin.n, block * kBlock, shared.b, at.stage, full, b_hint);
      tma_load<kCtasA>(a, origin.m, block * kBlock, shared.a, at.stage, full);
    }
    index += order.step;
    if (index >= order.count()) break;
  }
  shared.stages.drain(at);
}

// One warp runs this. Word copies take any strides, so no layout of the scales needs a pass of its
// own. Scales past the edge are skipped: they only meet results that are never stored.
template <class Storage, class Order>
CUTE_DEVICE void load_scales(Storage& shared, const Order& order, BlockRange blocks,
                             Strided<const float, 2> a_scale, Strided<const float, 2> b_scale,
                             int m, int n) {
  constexpr int kTokens = decltype(shared.a_scale)::kRows;
  constexpr int kSpans = decltype(shared.b_scale)::kRows;
  constexpr int kSpanRows = decltype(shared.b)::kRows / kSpans;
  static_assert(kSpans <= 32 && kBlock % kSpanRows == 0);

  const int lane = lane_index();
  typename decltype(shared.stages)::Cursor at;
  for (int index = order.first; index < order.count(); index += order.step) {
    const Origin origin = order.origin(index);
    const int tokens_left = min(m - origin.m, kTokens) - lane;
    const bool has_span = lane < kSpans && origin.n + lane * kSpanRows < n;
    const float* token = a_scale.at(origin.m + lane, blocks.begin);
    const float* span = b_scale.at((origin.n + lane * kSpanRows) / kBlock, blocks.begin);
    if (index == order.first) wait_for_predecessor();

    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      shared.stages.wait_empty(at);  // the consumers have read the stage's old scales
      const float* source = token;
      CUTE_UNROLL
      for (int row = 0; row < kTokens; row += 32, source += 32 * a_scale.stride[0]) {
        if (row < tokens_left) cp_async_word(shared.a_scale.at(lane, 0, at.stage) + row, source);
      }
      token += a_scale.stride[1];
      if (has_span) cp_async_word(shared.b_scale.at(lane, 0, at.stage), span);
      span += b_scale.stride[1];
      shared.stages.arrive_after_copies(at);
    }
  }
  cp_async_drain();
}

// Reads a warp's 16 rows of one K block as wgmma's register operand. A tiled copy would do the same,
// and double the time that the kernel takes to compile.
template <class Buffer, class Fragments>
CUTE_DEVICE void load_fragments(Buffer& buffer, int first_row, int stage, Fragments& fragments) {
  auto* words = reinterpret_cast<uint32_t*>(fragments.data());
  const int lane = lane_index();
  CUTE_UNROLL
  for (int k = 0; k < kBlock / 32; ++k, words += 4) {
    const auto* row = buffer.at(first_row + lane % 16, 32 * k | lane / 16 * 16, stage);
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1],
                                  words[2], words[3]);
  }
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

template <int kPending = 0, class Partial>
CUTE_DEVICE void finish_block(Partial& partial) {
  cute::warpgroup_wait<kPending>();
  cute::warpgroup_fence_operand(partial);  // later reads of it stay behind the wait
}

// The bias and the old output are where the fp32 sums start, so they cost no registers at the end
// and the result is rounded once. What lies past the edge counts as zero.
template <class T>
CUTE_DEVICE float addend(const T* address, bool inside) {
  T value{};
  if (inside) value = *address;
  return float(value);
}

}  // namespace cutegen
