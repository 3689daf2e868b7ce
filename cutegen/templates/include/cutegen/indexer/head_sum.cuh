// The indexer's epilogue: a weighted sum of ReLU scores over the heads.
#pragma once

#include "cutegen/arch/tensors.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/index_order.cuh"

namespace cutegen {

// Reduces a warp's scores, 16 keys by kTokens x kHeads columns, in the accumulator layout of wgmma and mma.sync.
//
// A lane holds a quarter of each token's heads for two keys. The four lanes of a quad transpose as they add, so that
// each ends with different logits: its bit 0 picks the key, and its bit 1 the token of a pair. The order of a logit's
// additions depends only on kHeads.
template <int kHeads, int kTokens>
struct HeadSum {
  static_assert(kTokens == 1 || kTokens % 2 == 0);
  static constexpr int kPieces = kHeads / 8, kPairs = (kTokens + 1) / 2;

  float weights[kTokens][kPieces][2];
  float* rows[kPairs];
  int offsets[kPairs];  // from a tile's first key to the lane's column of `rows`
  unsigned lengths[kPairs];

  // Returns which of the 16 keys the lane stores.
  CUTE_DEVICE static int own_key() { return lane_index() / 4 + lane_index() % 2 * 8; }

  // Prepares for `count` tokens from `token` on. Row 0 of `logits` is that of `first_token`.
  CUTE_DEVICE void load(const TokenKeys& keys, Strided<const float, 2> all_weights, int heads, Strided<float, 1> logits,
                        int first_token, int token, int count) {
    CUTE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const int own_head = lane_index() % 4 * 2;
      const float* own = all_weights.at(token + t, 0) + own_head;
      CUTE_UNROLL
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int head = i / 2 * 8 + i % 2;
        weights[t][i / 2][i % 2] = t < count && head < heads - own_head ? own[head] : 0.0f;
      }
    }
    CUTE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const int t = 2 * pair + lane_index() / 2 % 2;
      const KeySpan span = t < count && t < kTokens ? keys.span(token + t) : KeySpan{};
      rows[pair] = opaque(logits.at(token + t - first_token));
      offsets[pair] = own_key() - span.begin, lengths[pair] = span.length;
    }
  }

  // Stores the logits of the 16 keys from `key` on. `half_scale` is half the scale of the lane's own key, because
  // x + |x| is twice the ReLU. That form runs on the FMA pipe at twice the rate of a maximum, and keeps a NaN.
  template <class Scores>
  CUTE_DEVICE void store(const Scores& scores, int key, float half_scale) const {
    float sums[kTokens];
    CUTE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float by_key[2] = {};
      CUTE_UNROLL
      for (int i = 0; i < 4 * kPieces; ++i) {
        const float score = scores[4 * kPieces * t + i];
        by_key[i / 2 % 2] = fmaf(score + fabsf(score), weights[t][i / 4][i % 2], by_key[i / 2 % 2]);
      }
      sums[t] = exchange<1>(by_key[0], by_key[1]);
    }
    CUTE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const float logit = exchange<2>(sums[2 * pair], sums[kTokens > 1 ? 2 * pair + 1 : 0]) * half_scale;
      const unsigned column = key + offsets[pair];
      if (column < lengths[pair]) rows[pair][column] = logit;
    }
  }

 private:
  // Of two lanes kBit apart, the lower gets the sum of their `low` values, and the upper that of their `high` values.
  template <int kBit>
  CUTE_DEVICE static float exchange(float low, float high) {
    const bool upper = threadIdx.x & kBit;
    return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, kBit);
  }
};

}  // namespace cutegen
