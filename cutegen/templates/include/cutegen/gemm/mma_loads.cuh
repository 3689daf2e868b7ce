// The tile descriptor and the cp.async copies of the FP8 GEMM on mma.sync, dense or grouped.
#pragma once

#include "cutegen/arch/tma.cuh"
#include "cutegen/gemm/block_scales.cuh"
#include "cutegen/scheduler/group_order.cuh"
#include "cutegen/scheduler/stream_k.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

struct GemmWork {
  GroupTile tile;
  TileSplit part;
  int matrix;  // the index into A, its scales and the output; only masked grouping has more than one matrix

  CUTE_DEVICE bool is_end() const { return tile.is_end(); }
};

// Returns one matrix of a batch. A single matrix is returned as it is.
template <class T>
CUTE_DEVICE Strided<T, 2> matrix_at(const Strided<T, 3>& stack, int index) {
  return {stack.at(index, 0, 0), {stack.stride[1], stack.stride[2]}};
}

template <class T>
CUTE_DEVICE Strided<T, 2> matrix_at(const Strided<T, 2>& matrix, int) {
  return matrix;
}

// Two warps copy some rows of one K block, 16 bytes per thread and 8 rows per pass. Columns past `k` become zeros. The
// stage's other rows keep stale data, which only reaches results that are never stored.
template <class Copy, class Buffer, class T>
CUTE_DEVICE void copy_block(Buffer& buffer, int stage, Strided<const T, 2> matrix, int first_row, int rows, int block,
                            int k) {
  const int own_row = threadIdx.x % 64 / 8, own_column = threadIdx.x % 8 * 16, column = block * kBlock + own_column;
  const uint32_t target = cute::cast_smem_ptr_to_uint(buffer.at(own_row, own_column, stage));
  const T* source = matrix.at(first_row + own_row, 0) + column;
  CUTE_UNROLL
  for (int row = 0; row < Buffer::kRows; row += 8, source += 8 * matrix.stride[0]) {
    if (row < rows - own_row) Copy::copy_or_zero(target + row * kBlock, source, column < k);
  }
}

}  // namespace cutegen
