// The epilogue of a swap-AB GEMM whose tokens go to scattered rows. A warp transposes its accumulators through its own
// staging buffer, so it waits for no other warp.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cutegen/arch/convert.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/moe/indexed_rows.cuh"

namespace cutegen {

// A warp's results for 32 tokens in kGroups groups of 8 adjacent channels. `values[g][2 j + c]` is this lane's value in
// channel 8 g + lane / 4 of token 8 j + 2 (lane % 4) + c.
template <int kGroups>
struct TransposedBatch {
  static constexpr int kTokens = 32;
  float values[kGroups][8];

  // Writes the first `channels`, a multiple of 8, of the first `tokens` to the rows that `targets` lists. `staging` has
  // room for kTokens * kGroups vectors.
  template <class T>
  CUTE_DEVICE void store(uint4* staging, IndexedRows<T> out, const int* targets, int tokens, int channels) const {
    const int lane = fresh_lane();
    if constexpr (sizeof(T) == 4) {  // eight lanes already fill a sector
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (token >= tokens) continue;
        T* row = out.row(targets[token]) + lane / 4;
        CUTE_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          if (8 * group < channels) row[8 * group] = values[group][i];
        }
      }
    } else {
      __syncwarp();  // every lane has read the previous batch
      CUTE_UNROLL
      for (int group = 0; group < kGroups; ++group) stage<T>(staging, group, lane);
      __syncwarp();
      const int group = lane % kGroups;
      const IndexedRows<T> own = out.from_column(8 * group);
      uint4 vectors[kGroups];
      T* rows[kGroups];
      CUTE_UNROLL
      for (int i = 0, token = lane / kGroups; i < kGroups; ++i, token += kTokens / kGroups) {
        vectors[i] = staging[place(token, group)], rows[i] = own.row(targets[min(token, tokens - 1)]);
      }
      CUTE_UNROLL
      for (int i = 0, token = lane / kGroups; i < kGroups; ++i, token += kTokens / kGroups) {
        store_if(rows[i], vectors[i], token < tokens && 8 * group < channels);
      }
    }
  }

 private:
  // The swizzle keeps both the writes, by group, and the reads, by token, free of bank conflicts.
  CUTE_DEVICE static int place(int token, int group) { return group * kTokens + (token ^ group * (8 / kGroups)); }

  template <class T>
  CUTE_DEVICE void stage(uint4* staging, int group, int lane) const {
    const auto word = [&](int j) { return pack_pair<T>(values[group][2 * j], values[group][2 * j + 1]); };
    if constexpr (Target::kTma) {  // stmatrix came with TMA
      auto* target = reinterpret_cast<cute::uint128_t*>(staging + place(lane, group));
      cute::SM90_U16x8_STSM_T::copy(word(0), word(1), word(2), word(3), *target);
    } else {
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        uint4* vector = staging + place(i / 2 * 8 + lane % 4 * 2 + i % 2, group);
        reinterpret_cast<uint16_t*>(vector)[lane / 4] = word(i / 2) >> i % 2 * 16;
      }
    }
  }
};

}  // namespace cutegen
