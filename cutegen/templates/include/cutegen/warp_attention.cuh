// One warp's two products over a tile of keys, by mma.sync: 16 rows of scores, and their weighted values.
//
// An 8-bit cache is widened to fp16 in registers. ldmatrix then hands a lane four adjacent columns where
// mma.sync expects two pairs, so Q's columns are permuted to match, and so are the result's.
#pragma once

#include "cutegen/mma.cuh"
#include "cutegen/softmax.cuh"

namespace cutegen {

// `Stage` has panels of kPanelKeys keys. K's come first, and V's start at kValuePanel.
// Wide heads have no registers for all of Q, so its first kParkedSteps wait in shared memory.
template <class Element, class Stage, int kDim, int kValueDim, int kPanelKeys, int kValuePanel, int kParkedSteps>
struct WarpAttention {
  using Cached = typename Stage::Element;
  static constexpr bool kWidens = sizeof(Cached) == 1;
  using Operand = cute::conditional_t<kWidens, cutlass::half_t, Element>;
  using Keys = Panels<kPanelKeys, Stage>;
  static constexpr int kVector = 16 / sizeof(Cached);  // the columns of one ldmatrix row

  uint32_t queries[kDim / 16][4];
  uint32_t* parked;  // [step, word, lane]

  // Takes one of the thread's two rows from global memory, or zeros if it has no columns.
  CUTE_DEVICE void load_queries(int row, const Element* source, int columns) {
    const int own = kWidens ? 2 * first_column() : first_column();
    CUTE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      // One wide load would put the two words side by side, where mma.sync wants them apart.
      CUTE_UNROLL
      for (int far = 0; far < 2; ++far) {
        const bool inside = kWidens ? 16 * step < columns - own : 16 * step + 8 * far < columns;
        queries[step][row + 2 * far] = inside ? *reinterpret_cast<const uint32_t*>(source + own + 16 * step + far * (kWidens ? 2 : 8)) : 0;
      }
    }
  }

  // Returns what the row's scores must then be multiplied by.
  // A power of two brings a bf16 row's largest magnitude to 2^14. fp16 then holds all within 2^-31 of it exactly.
  CUTE_DEVICE float narrow_queries(int row) {
    if constexpr (cute::is_same_v<Element, Operand>) return 1;
    uint32_t most = 0;
    CUTE_UNROLL
    for (int i = row; i < kDim / 4; i += 2) most = __vmaxu2(most, queries[i / 4][i % 4] & 0x7fff7fff);
    int exponent = max(most >> 23, most >> 7 & 0xff);
    exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 1));
    exponent = max(max(exponent, __shfl_xor_sync(~0u, exponent, 2)), 15) - 14;
    const float factor = __uint_as_float(254 - exponent << 23);
    CUTE_UNROLL
    for (int i = row; i < kDim / 4; i += 2) {
      uint32_t& word = queries[i / 4][i % 4];
      word = pack_pair<Operand>(__uint_as_float(word << 16) * factor, __uint_as_float(word & 0xffff0000) * factor);
    }
    return __uint_as_float(exponent << 23);
  }

  CUTE_DEVICE void park_queries(uint32_t* place) {
    parked = place;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kParkedSteps; ++i) parked[32 * i + lane_index()] = queries[i / 4][i % 4];
    __syncwarp();
  }

  // scores = queries x K^T, for the keys from `first_key` of a stage.
  template <class Scores>
  CUTE_DEVICE void score(Stage& stage, int copy, int first_key, Scores& scores) {
    const Keys keys{stage, copy, first_key};
    CUTE_UNROLL
    for (int step = 0; step < kParkedSteps; ++step) load_matrices(queries[step], parked + 128 * step + 4 * lane_index());
    cute::clear(scores);
    CUTE_UNROLL
    for (int column = 0; column < kDim; column += 2 * kVector) {
      CUTE_UNROLL
      for (int key = 0; key < 2 * cute::size(scores); key += 16) {
        uint32_t words[4];  // two groups of 8 keys, each with two vectors of columns
        keys.load_two_groups(words, key, column);
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          if constexpr (kWidens) {
            add(scores, key / 8, queries[column / 16 + half], pair<0, 1>(words[half]), pair<2, 3>(words[half]));
            add(scores, key / 8 + 1, queries[column / 16 + half], pair<0, 1>(words[2 + half]), pair<2, 3>(words[2 + half]));
          } else {
            add(scores, key / 8 + half, queries[column / 16], words[2 * half], words[2 * half + 1]);
          }
        }
      }
    }
  }

  // sums += weights x V, for the same keys.
  template <class Weights, class Sums>
  CUTE_DEVICE static void weigh(Stage& stage, int copy, int first_key, const Weights& weights, Sums& sums) {
    const Keys keys{stage, copy, first_key};
    CUTE_UNROLL
    for (int key = 0; key < 2 * cute::size(weights); key += 16) {
      const auto weight = [&](int i) { return pack_pair<Operand>(weights(key / 2 + 2 * i), weights(key / 2 + 2 * i + 1)); };
      const uint32_t left[] = {weight(0), weight(1), weight(2), weight(3)};
      CUTE_UNROLL
      for (int column = 0; column < kValueDim; column += 2 * kVector) {
        uint32_t words[4];
        keys.template load<true>(words, key, kValuePanel * Stage::kColumns + column);
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint32_t upper = words[2 * half], lower = words[2 * half + 1];
          const int group = (column + half * kVector) / 8;
          if constexpr (kWidens) {  // a vector's even columns, then its odd ones
            add(sums, group, left, pair<0, 2>(upper), pair<0, 2>(lower));
            add(sums, group + 1, left, pair<1, 3>(upper), pair<1, 3>(lower));
          } else {
            add(sums, group, left, upper, lower);
          }
        }
      }
    }
  }

  // Writes the thread's share of one row of such sums, each column in its place.
  template <class Sums>
  CUTE_DEVICE static void store(const Sums& sums, int row, float* target) {
    CUTE_UNROLL
    for (int i = 2 * row; i < kValueDim / 2; i += kWidens ? 8 : 4) {
      if constexpr (kWidens) {
        store_vector(target + i / 8 * 16 + 2 * first_column(), {sums(i), sums(i + 4), sums(i + 1), sums(i + 5)});
      } else {
        store_vector(target + i / 4 * 8 + first_column(), {sums(i), sums(i + 1)});
      }
    }
  }

 private:
  template <int kLow, int kHigh>
  CUTE_DEVICE static uint32_t pair(uint32_t word) { return widen<Operand, Cached, kLow, kHigh>(word); }

  // Adds a product to a group of 8 columns.
  template <class Sums>
  CUTE_DEVICE static void add(Sums& sums, int group, const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
    multiply_add<Operand>(&sums(4 * group), left, upper, lower);
  }
};

}  // namespace cutegen
