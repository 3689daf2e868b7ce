// A thread's running sum of weighted values, and its way to global memory.
#pragma once

#include "cutegen/attention/softmax.cuh"

namespace cutegen {

// Hides where an address came from. The compiler would otherwise keep a register for each offset from it.
template <class T>
CUTE_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// The tensor cores add each block's product to `products`. Then come `absorb`, and `rescale` ahead of the next.
//
// In FP8 they keep only about 14 bits of a running sum, so there each block starts from zero and is added
// to an fp32 total. That addition also does the rescaling.
template <int kColumns, bool kFp8>
struct WeightedSum {
  using Values = decltype(cute::make_tensor<float>(cute::Int<kColumns / 2>{}));
  Values products, fp8_total;
  float pending[2];

  CUTE_DEVICE Values& total() { return kFp8 ? fp8_total : products; }

  CUTE_DEVICE void clear() {
    cute::clear(total());
    pending[0] = pending[1] = 0;
  }

  CUTE_DEVICE void restart(int first) { products(first) = products(first + 1) = products(first + 2) = products(first + 3) = 0; }

  CUTE_DEVICE void absorb(int first = 0, int count = kColumns / 2) {
    if constexpr (kFp8) {
      CUTE_UNROLL
      for (int i = first; i < first + count; ++i) fp8_total(i) = fmaf(fp8_total(i), pending[i / 2 % 2], products(i));
    }
  }

  CUTE_DEVICE void rescale(const float (&factor)[2]) {
    if constexpr (kFp8) {
      pending[0] = factor[0], pending[1] = factor[1];
    } else if (__any_sync(~0u, factor[0] != 1 || factor[1] != 1)) {
      each_value(products, [&](float& value, int row, int) { value *= factor[row]; });
    }
  }

  // Stores one of the thread's rows, from registers: shared memory has no room left, and a tile's rows
  // are no box. `columns` is a multiple of 8, and 0 for a row that is not there. The whole warp takes part.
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
      // Neighbouring lanes trade a pair of columns, so that every store fills whole sectors.
      const bool odd = lane_index() % 2;
      target = opaque(target + odd * 8 + (lane_index() & 2) * 2), columns -= odd * 8;
      CUTE_UNROLL
      for (int j = 0; j < kColumns / 8; j += 2) {
        const uint32_t left = pack_pair<T>(value(j, 0), value(j, 1)), right = pack_pair<T>(value(j + 1, 0), value(j + 1, 1));
        const uint32_t traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const uint2 words = {odd ? traded : left, odd ? right : traded};
        if (8 * j < columns) *reinterpret_cast<uint2*>(target + 8 * j) = words;
      }
    }
  }
};

}  // namespace cutegen
