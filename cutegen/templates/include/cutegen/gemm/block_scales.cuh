// What an FP8 blockwise GEMM reads besides its matrices: the scales, the bias and the previous output.
#pragma once

#include "cutegen/arch/convert.cuh"
#include "cutegen/scheduler/tile_order.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

// Returns whether the token scales can be copied 16 bytes at a time. Wide copies matter because every instruction of a
// producer delays the consumers on the same warp scheduler.
CUTE_DEVICE bool in_runs(const Strided<const float, 2>& a_scale) {
  return a_scale.stride[0] == 1 && a_scale.stride[1] % 4 == 0 && reinterpret_cast<uint64_t>(a_scale.data) % 16 == 0;
}

// Reads the bias or the previous output, or returns zero past the edge. These initialize the fp32 accumulators, so they
// cost no registers in the epilogue and the result is rounded once.
template <class T>
CUTE_DEVICE float addend(const T* address, bool inside) {
  T value{};
  if (inside) value = *address;
  return float(value);
}

}  // namespace cutegen
