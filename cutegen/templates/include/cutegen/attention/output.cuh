// A thread's part of the attention output O: its accumulator, and its store to global memory.
#pragma once

#include "cutegen/arch/tensors.cuh"
#include "cutegen/attention/softmax.cuh"

namespace cutegen {

// Each block's PV GEMM accumulates into `mma_acc`. Call `absorb` after it, and `rescale` before the next one.
//
// In FP8 the tensor cores accumulate with only about 14 bits, so each block starts from zero and is promoted to
// `fp8_acc` in fp32. That addition also does the online softmax's rescaling.
template <int kColumns, bool kFp8>
struct OutputAccumulator {
  using Values = decltype(cute::make_tensor<float>(cute::Int<kColumns / 2>{}));
  Values mma_acc, fp8_acc;
  float pending[2];

  CUTE_DEVICE Values& total() { return kFp8 ? fp8_acc : mma_acc; }

  CUTE_DEVICE void clear() {
    cute::clear(total());
    pending[0] = pending[1] = 0;
  }

  CUTE_DEVICE void restart(int first) {
    mma_acc(first) = mma_acc(first + 1) = mma_acc(first + 2) = mma_acc(first + 3) = 0;
  }

  CUTE_DEVICE void absorb(int first = 0, int count = kColumns / 2) {
    if constexpr (kFp8) {
      CUTE_UNROLL
      for (int i = first; i < first + count; ++i) fp8_acc(i) = fmaf(fp8_acc(i), pending[i / 2 % 2], mma_acc(i));
    }
  }

  CUTE_DEVICE void rescale(const float (&factor)[2]) {
    if constexpr (kFp8) {
      pending[0] = factor[0], pending[1] = factor[1];
    } else if (__any_sync(~0u, factor[0] != 1 || factor[1] != 1)) {
      each_value(mma_acc, [&](float& value, int row, int) { value *= factor[row]; });
    }
  }

  // Stores one of the thread's rows straight from registers, because shared memory has no room left and a tile's rows
  // do not form a TMA box. `columns` is a multiple of 8, and 0 for an absent row. The whole warp takes part.
  template <class T>
  CUTE_DEVICE void store(int row, float scale, T* target, int columns) {
    const auto value = [&](int group, int c) { return total()(4 * group + 2 * row + c) * scale; };
    if constexpr (sizeof(T) == 4) {
      target = opaque(target + first_column());
      CUTE_UNROLL
      for (int j = 0; j < kColumns / 8; ++j) {
        if (8 * j < columns) store_vector(target + 8 * j, {value(j, 0), value(j, 1)});
      }
    } else {
      // Neighboring lanes exchange a pair of columns, so that every store fills whole sectors.
      const bool odd = lane_index() % 2;
      target = opaque(target + odd * 8 + (lane_index() & 2) * 2), columns -= odd * 8;
      CUTE_UNROLL
      for (int j = 0; j < kColumns / 8; j += 2) {
        const uint32_t left = pack_pair<T>(value(j, 0), value(j, 1)),
                       right = pack_pair<T>(value(j + 1, 0), value(j + 1, 1));
        const uint32_t traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const uint2 words = {odd ? traded : left, odd ? right : traded};
        if (8 * j < columns) *reinterpret_cast<uint2*>(target + 8 * j) = words;
      }
    }
  }
};

}  // namespace cutegen
