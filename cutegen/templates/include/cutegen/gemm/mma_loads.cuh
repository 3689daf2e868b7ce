// What feeds the FP8 GEMM's mma.sync consumers, dense or grouped: a scheduler, and loaders that follow its notes.
#pragma once

#include "cutegen/gemm/block_scales.cuh"
#include "cutegen/arch/tma.cuh"
#include "cutegen/scheduler/group_order.cuh"
#include "cutegen/scheduler/stream_k.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

struct GemmWork {
  GroupTile tile;
  Part part;
  int matrix;  // of A, its scales and the output; only the masked layout has more than one

  CUTE_DEVICE bool is_end() const { return tile.is_end(); }
};

// One of a stack of matrices. A lone one is a stack of itself.
template <class T>
CUTE_DEVICE Strided<T, 2> matrix_at(const Strided<T, 3>& stack, int index) { return {stack.at(index, 0, 0), {stack.stride[1], stack.stride[2]}}; }

template <class T>
CUTE_DEVICE Strided<T, 2> matrix_at(const Strided<T, 2>& matrix, int) { return matrix; }

// One warp runs this, or the next.
template <int kTileM, int kTileN, class Storage>
CUTE_DEVICE void schedule_dense(Storage& shared, int m, int n, int band, int k_blocks, int least_blocks) {
  const BandedOrder<kTileM, kTileN> order(m, n, band, 1, 0, 1);
  unsigned number = 0;
  Stripes{order.count(), k_blocks, least_blocks, int(gridDim.x)}.walk(blockIdx.x, [&](int index, const Part& part) {
    const Origin origin = order.origin(index);
    post_work(shared, number++, [&] { return GemmWork{{0, origin.m, min(m - origin.m, kTileM), origin.n}, part, 0}; });
  });
  post_work(shared, number, [] { return GemmWork{{-1}}; });
}

// Groups' tiles differ in their heights, so they are claimed and never striped.
template <bool kMasked, class Storage, class Order>
CUTE_DEVICE void schedule_grouped(Storage& shared, Order order, TileCounter counter, int k_blocks) {
  CUTE_NO_UNROLL
  for (unsigned number = 0, index = blockIdx.x;; index = uniform(counter.claim(gridDim.x))) {
    const GroupTile tile = order.locate(index);
    if (tile.rows > 0 || tile.is_end()) post_work(shared, number++, [&] { return GemmWork{tile, {{0, k_blocks}}, kMasked ? tile.group : 0}; });
    if (tile.is_end()) return counter.retire(gridDim.x);
  }
}

// Two warps copy some rows of one K block, 16 bytes a thread and 8 rows a pass. Columns past `k` become zeros.
// The stage's other rows keep stale data, which only meets results that are never stored.
template <class Copy, class Buffer, class T>
CUTE_DEVICE void copy_block(Buffer& buffer, int stage, Strided<const T, 2> matrix, int first_row, int rows, int block, int k) {
  const int own_row = threadIdx.x % 64 / 8, own_column = threadIdx.x % 8 * 16, column = block * kBlock + own_column;
  const uint32_t target = cute::cast_smem_ptr_to_uint(buffer.at(own_row, own_column, stage));
  const T* source = matrix.at(first_row + own_row, 0) + column;
  CUTE_UNROLL
  for (int row = 0; row < Buffer::kRows; row += 8, source += 8 * matrix.stride[0]) {
    if (row < rows - own_row) Copy::copy_or_zero(target + row * kBlock, source, column < k);
  }
}

template <class Storage, class Matrices>
CUTE_DEVICE void copy_tiles(Storage& shared, const Matrices& a, const Matrices& b, int n, int k) {
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GemmWork>(shared, [&](const GemmWork& note) {
    const GemmWork work = note;
    CUTE_NO_UNROLL
    for (int block = work.part.blocks.begin; block < work.part.blocks.end; ++block, at.advance()) {
      shared.stages.wait_empty(at);  // the consumers have left the stage
      copy_block<Copy>(shared.b, at.stage, matrix_at(b, work.tile.group), work.tile.column, n - work.tile.column, block, k);
      copy_block<Copy>(shared.a, at.stage, matrix_at(a, work.matrix), work.tile.row, work.tile.rows, block, k);
      shared.stages.arrive_after_copies(at);
    }
  });
  cp_async_drain();
}

// The same by TMA, which one warp runs.
template <bool kStacks, class Storage>
CUTE_DEVICE void request_tiles(Storage& shared, const cute::TmaDescriptor& a, const cute::TmaDescriptor& b) {
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GemmWork>(shared, [&](const GemmWork& work) {
    CUTE_NO_UNROLL
    for (int block = work.part.blocks.begin; block < work.part.blocks.end; ++block, at.advance()) {
      shared.stages.wait_empty(at);  // the consumers have left the stage
      if (cute::elect_one_sync()) {
        uint64_t* full = shared.stages.expect_tma(at);
        if constexpr (kStacks) {
          tma_load_box(b, work.tile.column, block * kBlock, shared.b.box(at.stage), full, L2Hint::EVICT_NORMAL, work.tile.group);
          tma_load_box(a, work.tile.row, block * kBlock, shared.a.box(at.stage), full, L2Hint::EVICT_NORMAL, work.matrix);
        } else {
          tma_load(b, work.tile.column, block * kBlock, shared.b, at.stage, full);
          tma_load(a, work.tile.row, block * kBlock, shared.a, at.stage, full);
        }
      }
      __syncwarp();
    }
  });
}

// One warp runs this.
template <class Storage, class Scales>
CUTE_DEVICE void copy_scales(Storage& shared, const Scales& a_scale, const Scales& b_scale, int n) {
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GemmWork>(shared, [&](const GemmWork& work) {
    const auto tokens = matrix_at(a_scale, work.matrix), weights = matrix_at(b_scale, work.tile.group);
    const BlockRange blocks = work.part.blocks;
    TileScales<1, Storage>(shared, tokens, weights, {work.tile.row, work.tile.column}, blocks.begin, work.tile.row + work.tile.rows, n)
        .copy(at, blocks.end - blocks.begin);
  });
  cp_async_drain();
}

}  // namespace cutegen
