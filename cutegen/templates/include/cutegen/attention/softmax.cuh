// Masking and the online softmax, in base 2.
//
// A thread holds two rows, 8 apart. Its value 4 j + 2 r + c lies in row r and column 8 j + 2 (lane % 4) + c, which is
// the accumulator layout of both wgmma and mma.sync.
#pragma once

#include "cutegen/arch/convert.cuh"
#include "cutegen/arch/fast_math.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/key_ranges.cuh"

namespace cutegen {

constexpr float kLowest = -1e30f;  // the initial running max; it is finite so that no difference is NaN

// Calls `f(value, row, column)`, with the column counted from the thread's first.
template <class Values, class F>
CUTE_DEVICE void each_value(Values& values, F f) {
  CUTE_UNROLL
  for (int i = 0; i < cute::size(values); ++i) f(values(i), i / 2 % 2, i / 4 * 8 + i % 2);
}

CUTE_DEVICE int first_column() { return lane_index() % 4 * 2; }

// Masks the scores outside each row's visible keys, in a block that starts at `key`.
template <bool kLocal, class Scores>
CUTE_DEVICE void hide_outside(Scores& scores, int key, const Span (&visible)[2]) {
  const int own = key + first_column();
  const Span spans[] = {{visible[0].begin - own, visible[0].end - own}, {visible[1].begin - own, visible[1].end - own}};
  each_value(scores, [&](float& score, int row, int column) {
    if (column >= spans[row].end || (kLocal && column < spans[row].begin)) score = minus_infinity();
  });
}

// Masks the scores whose bits are clear.
template <class Scores>
CUTE_DEVICE void hide_unset(Scores& scores, const uint32_t* upper, const uint32_t* lower) {
  constexpr int kWords = decltype(cute::size(scores))::value / 16;
  using Words = Vector<uint32_t, kWords>;
  const Words bits[] = {*reinterpret_cast<const Words*>(upper), *reinterpret_cast<const Words*>(lower)};
  each_value(scores, [&](float& score, int row, int column) {
    if (!(bits[row].value[column / 32] >> first_column() & 1 << column % 32)) score = minus_infinity();
  });
}

// Returns the float whose bits are the greatest as signed integers, or the least as unsigned ones.
template <bool kGreatest>
CUTE_DEVICE float extreme_bits(float a, float b, float c) {
  if constexpr (kGreatest) {
    asm("{ .reg .b32 x, y, z; mov.b32 x, %0; mov.b32 y, %1; mov.b32 z, %2;"
        " max.s32 x, x, y; max.s32 x, x, z; mov.b32 %0, x; }"
        : "+f"(a)
        : "f"(b), "f"(c));
  } else {
    asm("{ .reg .b32 x, y, z; mov.b32 x, %0; mov.b32 y, %1; mov.b32 z, %2;"
        " min.u32 x, x, y; min.u32 x, x, z; mov.b32 %0, x; }"
        : "+f"(a)
        : "f"(b), "f"(c));
  }
  return a;
}

// Reduces a row, which four lanes hold, with extreme_bits.
template <bool kGreatest, class Scores>
CUTE_DEVICE float extreme_bits(const Scores& scores, int row) {
  float parts[] = {scores(2 * row), scores(2 * row + 1)};
  CUTE_UNROLL
  for (int j = 1; j < cute::size(scores) / 4; ++j) {
    parts[j % 2] = extreme_bits<kGreatest>(parts[j % 2], scores(4 * j + 2 * row), scores(4 * j + 2 * row + 1));
  }
  const float own = extreme_bits<kGreatest>(parts[0], parts[1], parts[1]);
  const float pair = extreme_bits<kGreatest>(own, own, __shfl_xor_sync(~0u, own, 1));
  return extreme_bits<kGreatest>(pair, pair, __shfl_xor_sync(~0u, pair, 2));
}

// Finds the row maxima on integers, because only they have a three-way maximum in one instruction. The largest float
// has the greatest bits, unless all are negative: then it has the least.
template <class Scores>
CUTE_DEVICE void row_maxima(const Scores& scores, float (&top)[2]) {
  top[0] = extreme_bits<true>(scores, 0), top[1] = extreme_bits<true>(scores, 1);
  if (__any_sync(~0u, top[0] < 0 || top[1] < 0)) {
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) top[row] = fmaxf(top[row], extreme_bits<false>(scores, row));
  }
}

// Finds the row maxima without branches, so that the instructions of several row tiles can overlap.
template <class Scores>
CUTE_DEVICE void plain_row_maxima(const Scores& scores, float (&top)[2]) {
  CUTE_UNROLL
  for (int row = 0; row < 2; ++row) {
    float own = scores(2 * row);
    CUTE_UNROLL
    for (int i = 1; i < cute::size(scores) / 2; ++i) own = fmaxf(own, scores(i / 2 * 4 + 2 * row + i % 2));
    own = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
    top[row] = fmaxf(own, __shfl_xor_sync(~0u, own, 2));
  }
}

// The online softmax. A row's P is 2^(score - running_max), where the running max need not be the true maximum.
//
// For 16-bit P it moves only when a score exceeds it by kHeadroom (conditional rescaling), so the output is seldom
// rescaled. For FP8 it follows each block's own maximum, so that every block uses all of e4m3's range however long the
// row is.
template <bool kFp8>
struct OnlineSoftmax {
  static constexpr float kHeadroom = 8;  // no probability exceeds 2^8
  static constexpr float kDepth = 40;    // in FP8 the running max stays this near the true one, so sums stay finite

  float running_max[2] = {kLowest, kLowest}, highest[2] = {kLowest, kLowest};
  float sum[2] = {};  // the row sums over this thread's columns

  // Turns scores into P. `scale` must be positive. `factor` receives what rescales earlier output to the new running
  // max.
  template <class Scores>
  CUTE_DEVICE void update(Scores& scores, float scale, float (&factor)[2]) {
    float maxima[2];
    row_maxima(scores, maxima);
    update(scores, maxima, scale, factor);
  }

  template <class Scores>
  CUTE_DEVICE void update(Scores& scores, const float (&maxima)[2], float scale, float (&factor)[2]) {
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float top = maxima[row] * scale;
      const float before = running_max[row];
      if constexpr (kFp8) {
        highest[row] = fmaxf(highest[row], top);
        // A fully masked block changes nothing, because another tile with this row may skip it.
        if (top > kLowest) running_max[row] = fmaxf(top, highest[row] - kDepth) - kHeadroom;
      } else if (top > before + kHeadroom) {
        running_max[row] = top;
      }
      factor[row] = fast_exp2(before - running_max[row]);
    }
    each_value(scores, [&](float& score, int row, int column) {
      score = fast_exp2(fmaf(score, scale, -running_max[row]));
      sum[row] = column == 0 ? fmaf(sum[row], factor[row], score) : sum[row] + score;
    });
  }

  // Works like `update`, but finds the rows' maxima only when some score of the warp has used up the headroom.
  template <class Scores>
  CUTE_DEVICE void update_seldom(Scores& scores, float scale, float (&factor)[2]) {
    static_assert(!kFp8);
    float tops[2][2];
    each_value(scores, [&](float score, int row, int column) {
      tops[row][column % 2] = column < 2 ? score : fmaxf(tops[row][column % 2], score);
    });
    float maxima[] = {fmaxf(tops[0][0], tops[0][1]) * scale, fmaxf(tops[1][0], tops[1][1]) * scale};
    factor[0] = factor[1] = 1;
    if (__any_sync(~0u, maxima[0] > running_max[0] + kHeadroom || maxima[1] > running_max[1] + kHeadroom)) {
      CUTE_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float pair = fmaxf(maxima[row], __shfl_xor_sync(~0u, maxima[row], 1));
        const float top = fmaxf(pair, __shfl_xor_sync(~0u, pair, 2)), before = running_max[row];
        if (top > before + kHeadroom) running_max[row] = top;
        factor[row] = fast_exp2(before - running_max[row]);
        sum[row] *= factor[row];
      }
    }
    each_value(scores, [&](float& score, int row, int) {
      score = fast_exp2(fmaf(score, scale, -running_max[row]));
      sum[row] += score;
    });
  }

  // Returns a row's sum of P. The whole warp calls this.
  CUTE_DEVICE float total(int row) const {
    const float pair = sum[row] + __shfl_xor_sync(~0u, sum[row], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }
};

// The final normalization of a row.
struct Total {
  float normalizer;  // multiplies P V; 0 for a row that saw no key
  float log_sum;     // the log-sum-exp, in base e

  // `sink` is an attention sink: one more score, with no value. Minus infinity means that there is none.
  CUTE_DEVICE static Total of(float running_max, float row_sum, float sink) {
    const float common = fmaxf(running_max, sink * kLog2E), share = fast_exp2(running_max - common);
    const float total = fmaf(row_sum, share, fast_exp2(sink * kLog2E - common));
    return {total == 0 ? 0 : __fdividef(share, total), (common + __log2f(total)) * (1 / kLog2E)};
  }
};

// Rounds P into the register operand of the PV GEMM. FP8 takes keys in the order 0 1 8 9, 2 3 10 11, and V must match.
template <class T, class Scores, class Words>
CUTE_DEVICE void pack_probs(const Scores& scores, Words& words) {
  CUTE_UNROLL
  for (int word = 0; word < cute::size(words); ++word) {
    if constexpr (sizeof(T) == 2) {
      words(word) = pack_pair<T>(scores(2 * word), scores(2 * word + 1));
    } else {
      const int i = word / 2 * 8 + word % 2 * 2;
      asm("{ .reg .b16 low, high;"
          " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
          " mov.b32 %0, {low, high}; }"
          : "=r"(words(word))
          : "f"(scores(i)), "f"(scores(i + 1)), "f"(scores(i + 4)), "f"(scores(i + 5)));
    }
  }
}

}  // namespace cutegen
