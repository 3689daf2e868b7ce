// Prefill of bf16 queries on an 8-bit cache, with both GEMMs in fp16.
//
// Upcasting a pair of bytes takes four instructions to bf16, and one or two to fp16. Those instructions compete with
// the softmax's, and Q is converted only once for each tile. The two structs here make up for fp16's narrow range.
#pragma once

#include "cutegen/attention/half_range.cuh"
#include "cutegen/attention/softmax.cuh"

namespace cutegen {

// The factors that turn each of a thread's two rows of scores into base-2 exponents.
struct RowScales {
  float of[2];

  // Converts a warp's 16 rows of bf16 queries to fp16 in place. A row goes to the four lanes that will hold its scores.
  template <int kTileRows, class Buffer>
  CUTE_DEVICE void downcast_queries(Buffer& buffer, int stage, int warp, float scale) {
    constexpr int kVectors = 2 * Buffer::kRows / kTileRows;  // of 8 columns, for each lane
    const int lane = fresh_lane();
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto vector = [&](int i) -> uint4& {
        auto* first = buffer.at(lane / 4, lane % 4 * 16 + i % 2 * 8, stage);
        return *reinterpret_cast<uint4*>(first + (i / 2 * kTileRows + 16 * warp + 8 * row) * Buffer::kColumns);
      };
      uint32_t most = 0;
#pragma unroll 2
      for (int i = 0; i < kVectors; ++i) {
        const uint4 pairs = vector(i);
        for (uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w}) most = larger_magnitudes(most, pair);
      }
      const HalfRange range(most);
#pragma unroll 2
      for (int i = 0; i < kVectors; ++i) {
        const uint4 pairs = vector(i);
        vector(i) = {range.downcast(pairs.x), range.downcast(pairs.y), range.downcast(pairs.z),
                     range.downcast(pairs.w)};
      }
      of[row] = fmaxf(scale * range.unit(), 1e-36f);  // a masked score times 0 would be NaN
    }
    __syncwarp();  // every lane's stores come before the warp's loads of Q
  }
};

// fp16 flushes a probability 2^-25 below the running max, but behind a strong attention sink a long row's many such
// keys still add up. So the running max also moves down to a block whose scores all lie far below it, and the fp32
// accumulators are scaled up to match.
struct Fp16Softmax : OnlineSoftmax<false> {
  // A block's largest probability stays between 2^kLeast and 2^kMost, and a move brings it to 2^kMiddle.
  static constexpr float kLeast = -8, kMiddle = 6, kMost = 12;
  static constexpr float kDeepest = 60;  // the running max falls no further below the true one, so sums stay finite

  template <class Scores>
  CUTE_DEVICE void update(Scores& scores, const RowScales& scales, float (&factor)[2]) {
    float maxima[2];
    row_maxima(scores, maxima);
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float top = maxima[row] * scales.of[row], before = running_max[row];
      highest[row] = fmaxf(highest[row], top);
      // A fully masked block changes nothing, because another tile with this row may skip it.
      if (top > before + kMost || (top < before + kLeast && top > kLowest)) {
        running_max[row] = fmaxf(top, highest[row] - kDeepest) - kMiddle;
      }
      factor[row] = fast_exp2(before - running_max[row]);
    }
    each_value(scores, [&](float& score, int row, int column) {
      score = fast_exp2(fmaf(score, scales.of[row], -running_max[row]));
      sum[row] = column == 0 ? fmaf(sum[row], factor[row], score) : sum[row] + score;
    });
  }
};

}  // namespace cutegen
