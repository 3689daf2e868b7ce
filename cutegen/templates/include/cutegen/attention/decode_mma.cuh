// One warp's decode attention over a tile of keys, on mma.sync. Both GEMMs are swap-AB: keys and V's columns take the
// M = 16 side, and the query rows take N = 8, so a few rows waste little work.
//
// Rows come in groups of 8, and a thread holds row 2 (lane % 4) and the next of each group. Its keys are lane / 4 and
// every eighth after it.
//
// An 8-bit cache is upcast to fp16 in registers. ldmatrix then gives a lane four adjacent columns where mma.sync
// expects two pairs, so Q's columns are permuted to match, and so are the result's.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/attention/half_range.cuh"
#include "cutegen/attention/softmax.cuh"

namespace cutegen {

// A swap-AB accumulator: kGroups groups of query rows by kSize keys or output columns.
template <int kGroups, int kSize>
struct TransposedTile {
  float pieces[kGroups][kSize / 16][4];

  // Calls `f(value, row, offset)`, with the thread's rows counted from 0 and the offset from its first.
  template <class F>
  CUTE_DEVICE void each(F f) {
    CUTE_UNROLL
    for (int i = 0; i < kGroups * kSize / 4; ++i) {
      const int group = i / (kSize / 4), piece = i % (kSize / 4) / 4;
      f(pieces[group][piece][i % 4], 2 * group + i % 2, 16 * piece + i / 2 % 2 * 8);
    }
  }
};

// The online softmax of softmax.cuh, on transposed scores. A row lies in eight lanes, which communicate only when a
// running max must move.
//
// kFollowsDown is for bf16 and e4m3 queries, whose PV GEMM runs in fp16. fp16 flushes a probability 2^-25 below the
// running max, but behind a strong attention sink a long row's many such keys still add up. So the running max also
// moves down to a tile whose scores all lie far below it, and the fp32 accumulators are scaled up to match.
template <int kRows, bool kFollowsDown>
struct TransposedSoftmax {
  static constexpr float kFloor = 12;       // a tile's largest probability stays above 2^-12
  static constexpr float kLargestSum = 60;  // unless the sum would pass 2^60

  float running_max[kRows], sum[kRows];

  CUTE_DEVICE TransposedSoftmax() {
    CUTE_UNROLL
    for (int row = 0; row < kRows; ++row) running_max[row] = kLowest, sum[row] = 0;
  }

  // Turns scores into P. `rescale(factors)` must rescale the output accumulator to the new running maxima.
  template <class Scores, class Rescale>
  CUTE_DEVICE void update(Scores& scores, Rescale rescale) {
    float top[kRows], factor[kRows];
    scores.each([&](float score, int row, int key) { top[row] = key ? fmaxf(top[row], score) : score; });
    if (any_moves(top)) {
      CUTE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float most = over_lanes(top[row], [](float a, float b) { return fmaxf(a, b); }),
                    before = running_max[row];
        if (exceeds(most, row)) running_max[row] = most;
        if constexpr (kFollowsDown) {
          const float lowest = before + __log2f(total(row)) - kLargestSum;
          if (most < before - kFloor && most > kLowest) running_max[row] = fmaxf(most, lowest);
        }
        factor[row] = fast_exp2(before - running_max[row]);
        sum[row] *= factor[row];
      }
      rescale(factor);
    }
    scores.each([&](float& score, int row, int) { sum[row] += score = fast_exp2(score - running_max[row]); });
  }

  CUTE_DEVICE float total(int row) const {
    return over_lanes(sum[row], [](float a, float b) { return a + b; });
  }

 private:
  CUTE_DEVICE bool exceeds(float score, int row) const {
    return score > running_max[row] + OnlineSoftmax<false>::kHeadroom;
  }

  CUTE_DEVICE bool any_moves(const float (&top)[kRows]) const {
    bool rises = false;
    CUTE_UNROLL
    for (int row = 0; row < kRows; ++row) rises |= exceeds(top[row], row);
    if constexpr (!kFollowsDown) return __any_sync(~0u, rises);
    // Each of the warp's rows has a bit, set if some lane has a score near its running max. One more bit holds `rises`.
    uint32_t bits = rises ? 1u << 4 * kRows : 0;
    const uint32_t first_row = 1u << lane_index() % 4 * kRows;
    CUTE_UNROLL
    for (int row = 0; row < kRows; ++row) bits |= top[row] < running_max[row] - kFloor ? 0 : first_row << row;
    return __reduce_or_sync(~0u, bits) != (1u << 4 * kRows) - 1;
  }

  template <class Join>
  CUTE_DEVICE static float over_lanes(float value, Join join) {
    CUTE_UNROLL
    for (int distance = 4; distance < 32; distance *= 2) value = join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }
};

// `Stage` holds swizzle atom columns of kStageKeys keys. K's come first, and V's start at kFirstValueAtomColumn. Large
// head dims leave no registers for all of Q, so its first kParkedSteps slices of 16 columns stay in shared memory.
template <class Element, class Stage, int kGroups, int kDim, int kValueDim, int kStageKeys, int kFirstValueAtomColumn,
          int kParkedSteps>
struct DecodeMma {
  using Cached = typename Stage::Element;
  static constexpr bool kUpcasts = sizeof(Cached) == 1;
  using Operand = cute::conditional_t<kUpcasts, cutlass::half_t, Element>;
  using Keys = AtomColumns<kStageKeys, Stage>;
  static constexpr int kLoadSteps = kUpcasts ? 2 : 1;  // the 16-column steps in one ldmatrix

  uint32_t queries[kDim / 16][2 * kGroups];  // here a lane has the row lane / 4 of each group
  TransposedTile<kGroups, kValueDim> acc = {};
  uint32_t* parked;  // [step, word, lane]

  CUTE_DEVICE void load_queries(int group, const Element* source, int columns) {
    const int own = kUpcasts ? 2 * first_column() : first_column();
    CUTE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      uint2 words = {};
      const Element* pairs = source + own + 16 * step;
      if constexpr (sizeof(Element) == 1) {  // convert_queries spreads these four bytes over both words
        if (16 * step < columns - own) words.x = *reinterpret_cast<const uint32_t*>(pairs);
      } else if constexpr (kUpcasts) {
        if (16 * step < columns - own) words = *reinterpret_cast<const uint2*>(pairs);
      } else {
        if (16 * step < columns) words.x = *reinterpret_cast<const uint32_t*>(pairs);
        if (16 * step + 8 < columns) words.y = *reinterpret_cast<const uint32_t*>(pairs + 8);
      }
      queries[step][2 * group] = words.x, queries[step][2 * group + 1] = words.y;
    }
  }

  // Converts a group's queries to the MMA's dtype, which may change the thread's `scales`.
  CUTE_DEVICE void convert_queries(int group, float* scales) {
    if constexpr (sizeof(Element) == 1) {
      CUTE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        const uint32_t bytes = queries[step][2 * group];
        queries[step][2 * group] = upcast<Operand, Element, 0, 1>(bytes);
        queries[step][2 * group + 1] = upcast<Operand, Element, 2, 3>(bytes);
      }
    } else if constexpr (!cute::is_same_v<Element, Operand>) {
      downcast_queries(group, scales);
    }
  }

  // Converts a group's bf16 queries to fp16, and makes the thread's `scales` undo their scaling.
  CUTE_DEVICE void downcast_queries(int group, float* scales) {
    uint32_t most = 0;
    CUTE_UNROLL
    for (int i = 0; i < kDim / 8; ++i) most = larger_magnitudes(most, queries[i / 2][2 * group + i % 2]);
    const HalfRange range(most);
    CUTE_UNROLL
    for (int i = 0; i < kDim / 8; ++i) {
      uint32_t& word = queries[i / 2][2 * group + i % 2];
      word = range.downcast(word);
    }
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      scales[row] *= __uint_as_float(__shfl_sync(~0u, range.exponent, 4 * (first_column() + row)) << 23);
    }
  }

  CUTE_DEVICE void park_queries(uint32_t* place) {
    static_assert(kGroups == 2);
    parked = place;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kParkedSteps; ++i) parked[32 * i + lane_index()] = queries[i / 4][i % 4];
    __syncwarp();
  }

  // Returns S^T = K Q^T for a stage's keys from `first_key` on.
  template <int kKeys>
  CUTE_DEVICE TransposedTile<kGroups, kKeys> qk_gemm(Stage& stage, int copy, int first_key) {
    constexpr int kChains = kKeys == 16 ? 2 : 1;  // each MMA waits for the previous one in its chain
    const Keys keys{stage, copy, first_key};
    TransposedTile<kGroups, kKeys> scores[kChains] = {};
    if constexpr (kParkedSteps > 0) {
      CUTE_UNROLL
      for (int step = 0; step < kParkedSteps; ++step) {
        load_matrices(queries[step], parked + 128 * step + 4 * lane_index());
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < kDim / 16 / kLoadSteps * (kKeys / 16); ++i) {
      const int piece = i % (kKeys / 16), first = i / (kKeys / 16) * kLoadSteps;
      uint32_t words[4];
      keys.load(words, 16 * piece, 16 * first);
      CUTE_UNROLL
      for (int step = first; step < first + kLoadSteps; ++step) {
        const uint32_t upper = words[2 * (step - first)], lower = words[2 * (step - first) + 1];
        if constexpr (kUpcasts) {
          add(scores[step % kChains], piece,
              {pair<0, 1>(upper), pair<0, 1>(lower), pair<2, 3>(upper), pair<2, 3>(lower)}, queries[step]);
        } else {
          add(scores[step % kChains], piece, words, queries[step]);
        }
      }
    }
    if constexpr (kChains == 2) {
      scores[0].each([&](float& score, int row, int key) { score += scores[1].pieces[row / 2][0][key / 4 + row % 2]; });
    }
    return scores[0];
  }

  // Computes O^T += V^T P^T for a stage's keys from `first_key` on.
  template <int kKeys>
  CUTE_DEVICE void pv_gemm(Stage& stage, int copy, int first_key, const TransposedTile<kGroups, kKeys>& probs) {
    const Keys keys{stage, copy, first_key};
    CUTE_UNROLL
    for (int piece = 0; piece < kKeys / 16; ++piece) {
      uint32_t right[2 * kGroups];
      CUTE_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float* rows = probs.pieces[i / 2][piece] + i % 2 * 2;
        cute::SM75_U32x1_MOVM_T::copy(pack_pair<Operand>(rows[0], rows[1]), right[i]);
      }
      CUTE_UNROLL
      for (int first = 0; first < kValueDim / 16; first += kLoadSteps) {
        uint32_t words[4];
        keys.template load_two_groups<true>(words, 16 * piece, kFirstValueAtomColumn * Stage::kColumns + 16 * first);
        CUTE_UNROLL
        for (int i = 0; i < kLoadSteps; ++i) {
          if constexpr (kUpcasts) {  // the even columns, then the odd ones
            add(acc, first + i,
                {pair<0, 2>(words[i]), pair<1, 3>(words[i]), pair<0, 2>(words[2 + i]), pair<1, 3>(words[2 + i])},
                right);
          } else {
            add(acc, first, words, right);
          }
        }
      }
    }
  }

  // Writes the thread's part of one of its output rows, with the columns back in order.
  CUTE_DEVICE void store(int row, float* target) const {
    CUTE_UNROLL
    for (int piece = 0; piece < kValueDim / 16; ++piece) {
      const float* own = acc.pieces[row / 2][piece] + row % 2;
      float* place = target + 16 * piece + lane_index() / 4 * kLoadSteps;
      place[0] = own[0], place[kUpcasts ? 1 : 8] = own[2];
    }
  }

 private:
  template <int kLow, int kHigh>
  CUTE_DEVICE static uint32_t pair(uint32_t word) {
    return upcast<Operand, Cached, kLow, kHigh>(word);
  }

  template <int kSize>
  CUTE_DEVICE static void add(TransposedTile<kGroups, kSize>& to, int piece, const uint32_t (&left)[4],
                              const uint32_t (&right)[2 * kGroups]) {
    CUTE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      multiply_add<Operand>(to.pieces[group][piece], left, right[2 * group], right[2 * group + 1]);
    }
  }
};

}  // namespace cutegen
