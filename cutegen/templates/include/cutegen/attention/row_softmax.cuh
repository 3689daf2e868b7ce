// Masking, the online softmax and the output's store, for a thread that holds one whole row of a tile. That is how
// tensor memory delivers an accumulator, so no reduction crosses lanes.
#pragma once

#include "cutegen/attention/custom_mask.cuh"
#include "cutegen/attention/softmax.cuh"

namespace cutegen {

// Calls `f(value, column)` for each value of a row.
template <int kColumns, class F>
CUTE_DEVICE void each_column(float (&values)[kColumns], F f) {
  CUTE_UNROLL
  for (int column = 0; column < kColumns; ++column) f(values[column], column);
}

// A bit for each key of a block that a row sees.
template <int kKeys>
struct alignas(kKeys / 8) RowMask {
  static constexpr int kWords = kKeys / 32;
  uint32_t words[kWords];

  // Returns the mask of a row that sees the `visible` keys, in a block that starts at `key`.
  CUTE_DEVICE static RowMask of(Span visible, int key) {
    RowMask mask;
    CUTE_UNROLL
    for (int i = 0; i < kWords; ++i, key += 32) {
      mask.words[i] = low_bits(visible.end - key) & ~low_bits(visible.begin - key);
    }
    return mask;
  }

  // Hides the keys that `is_visible(column)` rejects. The loop bounds the registers of a long function with loads.
  template <class IsVisible>
  CUTE_DEVICE void keep(IsVisible is_visible) {
    CUTE_NO_UNROLL
    for (int bit = 0; bit < 32; bit += 2) {
      CUTE_UNROLL
      for (int i = 0; i < 2 * kWords; ++i) {
        if (!is_visible(i / 2 * 32 + bit + i % 2)) words[i / 2] &= ~(1u << bit + i % 2);
      }
    }
  }

  CUTE_DEVICE void apply(float (&scores)[kKeys]) const {
    each_column(scores, [&](float& score, int column) {
      if (!(words[column / 32] & 1u << column % 32)) score = minus_infinity();
    });
  }
};

// The online softmax of one row, in base 2, with OnlineSoftmax's conditional rescaling.
struct RowSoftmax {
  static constexpr int kChains = 4;  // independent maxima and sums, since few warps hide an instruction's latency

  float running_max = kLowest;
  float sum = 0;

  // Moves the running max if a block's scores have used up its headroom. `scale` must be positive. Returns the factor
  // that rescales the earlier output, which is 1 if the row has seen no key yet.
  template <int kKeys>
  CUTE_DEVICE float admit(float (&scores)[kKeys], float scale) {
    float tops[kChains];
    each_column(scores, [&](float score, int column) {
      tops[column % kChains] = column < kChains ? score : fmaxf(tops[column % kChains], score);
    });
    const float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) * scale;
    const bool moves = top > running_max + OnlineSoftmax<false>::kHeadroom;
    const float factor = moves && sum != 0 ? fast_exp2(running_max - top) : 1;
    running_max = moves ? top : running_max;
    sum *= factor;
    return factor;
  }

  // Turns 2 * kWords admitted scores into P, with two values of T in each word.
  template <class T, int kWords>
  CUTE_DEVICE void exponentiate(const float* scores, float scale, uint32_t (&probs)[kWords]) {
    float sums[kChains];
    CUTE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const float low = fast_exp2(fmaf(scores[2 * i], scale, -running_max));
      const float high = fast_exp2(fmaf(scores[2 * i + 1], scale, -running_max));
      sums[i % kChains] = i < kChains ? low + high : sums[i % kChains] + (low + high);
      probs[i] = pack_pair<T>(low, high);
    }
    sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Stores each lane's row, times `scale`. `columns` is a multiple of 8, and 0 for an absent row. The whole warp takes
// part: neighboring lanes exchange halves of 32 bytes, so that every store fills whole sectors.
template <class T, int kColumns>
CUTE_DEVICE void store_own_row(const float (&values)[kColumns], float scale, T* target, int columns) {
  constexpr int kHalf = 16 / sizeof(T);  // in columns
  const int odd = lane_index() % 2;
  T* targets[2];  // this lane's part of the even lane's row, and of the odd lane's
  int ends[2];
  CUTE_UNROLL
  for (int row = 0; row < 2; ++row) {
    targets[row] = reinterpret_cast<T*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(target), row, 2)) + odd * kHalf;
    ends[row] = __shfl_sync(~0u, columns, row, 2) - odd * kHalf;
    __builtin_assume(__isGlobal(targets[row]));
  }
  const auto word_at = [&](int column) {
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(values[column] * scale);
    } else {
      return pack_pair<T>(values[column] * scale, values[column + 1] * scale);
    }
  };
  CUTE_UNROLL
  for (int first = 0; first < kColumns; first += 2 * kHalf) {
    Vector<uint32_t, 4> halves[2];
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t left = word_at(first + i * kHalf / 4), right = word_at(first + kHalf + i * kHalf / 4);
      const uint32_t traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
      halves[0].value[i] = odd ? traded : left, halves[1].value[i] = odd ? right : traded;
    }
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      if (first < ends[row]) *reinterpret_cast<Vector<uint32_t, 4>*>(targets[row] + first) = halves[row];
    }
  }
}

}  // namespace cutegen
