// The PV GEMM of latent attention on wgmma with its operands swapped, for e4m3 values.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/arch/wgmma.cuh"

namespace cutegen {

// One warp's part of V^T P^T: kColumns adjacent columns of the value, by all kRows rows.
//
// Each 16 columns are the warp's rows of one wgmma. A transposed load of bytes gives a lane two keys by two columns, so
// the even columns come first in those rows, and the odd ones second.
template <int kRows, int kColumns>
struct TransposedValueGemm {
  using Operand = cutlass::half_t;
  static constexpr int kWarpColumns = kColumns, kTiles = kColumns / 16;
  static constexpr float kUnit = 1;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::rs_op_selector<Operand, Operand, float, cute::Shape<cute::_64, cute::Int<kRows>, cute::_16>>()));
  using Operands = Fragments<Operand, 2>;  // a batch of wgmmas: 32 columns by 16 keys
  static constexpr int kStepBatches = kTiles / 2;
  static_assert(kRows == 64 && kTiles % 2 == 0);

  const int first;  // the warp's first column
  float acc[kTiles][kRows / 2] = {};

  // `records` starts at the swizzle atom that holds the warp's columns.
  template <class Records>
  CUTE_DEVICE void load(Operands& operands, const Records& records, int batch) const {
    uint32_t codes[4];
    load_matrices<true>(codes, records.at(batch / kStepBatches * 16, batch % kStepBatches * 32, records.lane % 16,
                                          first % 128 + records.lane / 16 * 16));
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      operands.words(2 * i) = upcast<Operand, cutlass::float_e4m3_t, 0, 2>(codes[i]);
      operands.words(2 * i + 1) = upcast<Operand, cutlass::float_e4m3_t, 1, 3>(codes[i]);
    }
  }

  // Multiplies each row by its factor, unless all are one. No wgmma may be in flight.
  CUTE_DEVICE void rescale(const float* factors) {
    const int lane = fresh_lane();
    const float2* pairs = reinterpret_cast<const float2*>(factors);
    const float2 own = pairs[lane];
    if (!__any_sync(~0u, own.x != 1 || own.y != 1)) return;
    CUTE_UNROLL
    for (int piece = 0; piece < kRows / 8; ++piece) {
      const float2 pair = pairs[4 * piece + lane % 4];
      CUTE_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) acc[i / 4][4 * piece + i % 4] *= i % 2 ? pair.y : pair.x;
    }
  }

  // `probs` has P's descriptor for each 16 keys.
  template <class Probs>
  CUTE_DEVICE void issue(Operands& operands, const Probs& probs, int batch) {
    auto sums = accumulators();
    cute::warpgroup_fence_operand(sums);  // the rescaling and the upcasts stay ahead of the wgmmas
    cute::warpgroup_fence_operand(operands.words);
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto own = sums(cute::_, batch % kStepBatches * 2 + i);
      Mma{}.call(operands.operand()(cute::_, i), probs(cute::_, batch / kStepBatches), own);
    }
    cute::warpgroup_commit_batch();
  }

  CUTE_DEVICE void wait() {
    auto sums = accumulators();
    wait_wgmma<0>(sums);
  }

  // Returns a bound on the magnitudes in a row whose probabilities add up to `sum`. No code exceeds 448.
  CUTE_DEVICE static float bound(int, float sum) { return 448 * sum; }

  // Returns the row that a thread stores as its number `which`.
  CUTE_DEVICE static int row_of(int which) {
    const int lane = fresh_lane();
    return 8 * which + lane % 4 * 2 + lane / 4 % 2;
  }

  // Gives a thread four adjacent values of that row, out of the 16 columns from `column` on, and returns the first
  // one's column. Lanes that lie four apart trade two columns of one row for two of the other.
  CUTE_DEVICE int four_columns(int which, int column, float (&values)[4]) const {
    const float* piece = acc[column / 16] + 4 * which;
    const bool odd = lane_index() / 4 % 2;
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float other = __shfl_xor_sync(~0u, odd ? piece[2 * i] : piece[2 * i + 1], 4);
      values[i] = odd ? other : piece[2 * i], values[i + 2] = odd ? piece[2 * i + 1] : other;
    }
    return first + column + lane_index() / 8 * 4;
  }

 private:
  CUTE_DEVICE auto accumulators() {
    return cute::make_tensor(cute::make_rmem_ptr(&acc[0][0]), cute::Shape<cute::Int<kRows / 2>, cute::Int<kTiles>>{});
  }
};

}  // namespace cutegen
