// The QK GEMM and the PV GEMM of prefill on mma.sync, for a warp's m16 row tiles and one KV block.
//
// Fragments are double-buffered: the next ones are read from shared memory before the MMAs on the current ones.
//
// From 8-bit rows, ldmatrix gives a lane four adjacent columns where a 16-bit MMA expects two pairs, so Q's columns are
// taken in that order too. From 8-bit V it gives even and odd columns together, which in_column_order undoes.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/attention/output.cuh"

namespace cutegen {

template <class Element, class Stored, int kDim, int kValueDim, int kKeys>
struct PrefillMma {
  static constexpr bool kBytes = sizeof(Stored) == 1, kFp8 = sizeof(Element) == 1 && Target::kFp8Mma;
  static constexpr bool kUpcasts = kBytes && !kFp8;
  static constexpr int kStep = 32 / sizeof(Stored);  // the columns of one ldmatrix
  static constexpr int kDepth = kFp8 ? 32 : 16;      // the K dimension of one MMA
  using Operand = cute::conditional_t<sizeof(Element) == 1 && !kFp8, cutlass::half_t, Element>;
  using Scores = decltype(cute::make_tensor<float>(cute::Int<kKeys / 2>{}));
  using Probs = decltype(cute::make_tensor<uint32_t>(cute::Int<kKeys / kDepth * 4>{}));
  using Accumulator = OutputAccumulator<kValueDim, kFp8>;

  // Computes S = Q K^T. Both GEMMs call `meanwhile` once the tensor cores are busy, which hides its instructions.
  template <class Queries, class Keys, int kRowTiles, class Meanwhile>
  CUTE_DEVICE static void qk_gemm(const Queries& q, const Keys& k, Scores (&scores)[kRowTiles], Meanwhile meanwhile) {
    constexpr int kSteps = kDim / kStep, kGroups = kKeys / 16, kParts = kStep / kDepth;
    uint32_t queries[2][kRowTiles][kParts][4], keys[2][4];
    const auto fetch = [&](int index) {
      const int step = index / kGroups, group = index % kGroups;
      CUTE_UNROLL
      for (int row_tile = 0; row_tile < kRowTiles * (group == 0); ++row_tile) {
        load_queries(q, 16 * row_tile, step * kStep, queries[step % 2][row_tile]);
      }
      k.load_two_groups(keys[index % 2], 16 * group, step * kStep);
    };
    fetch(0);
    CUTE_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) cute::clear(scores[row_tile]);
    CUTE_UNROLL
    for (int index = 0; index < kSteps * kGroups; ++index) {
      if (index + 1 < kSteps * kGroups) fetch(index + 1);
      if (index == kSteps * kGroups / 8) meanwhile();
      const uint32_t (&words)[4] = keys[index % 2];
      CUTE_UNROLL
      for (int i = 0; i < 2 * kParts; ++i) {
        const int first = i % 2 * 2 + i / 2;
        const uint32_t near = pair<0, 1>(words[first]), far = pair<2, 3>(words[kUpcasts ? first : first + 1]);
        CUTE_UNROLL
        for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
          multiply_add<Operand>(&scores[row_tile](index % kGroups * 8 + i % 2 * 4),
                                queries[index / kGroups % 2][row_tile][i / 2], near, far);
        }
      }
    }
  }

  // Computes O += P V. FP8 MMAs accumulate with too few bits for a long sum, so each starts from zero and is promoted
  // to fp32 after the block's last keys.
  template <int kRowTiles, class Values, class Meanwhile>
  CUTE_DEVICE static void pv_gemm(const Probs (&probs)[kRowTiles], const Values& v, Accumulator (&acc)[kRowTiles],
                                  Meanwhile meanwhile) {
    constexpr int kSteps = kKeys / kDepth, kGroups = kValueDim / kStep, kPieces = kStep / 8;
    const auto step_of = [](int index) { return kFp8 ? index % kSteps : index / kGroups; };
    const auto group_of = [](int index) { return kFp8 ? index / kSteps : index % kGroups; };
    uint32_t values[2][kDepth / 16][4];
    const auto fetch = [&](int index) {
      CUTE_UNROLL
      for (int i = 0; i < kDepth / 16; ++i) {
        v.template load<true>(values[index % 2][i], step_of(index) * kDepth + 16 * i, group_of(index) * kStep);
      }
    };
    fetch(0);
    CUTE_UNROLL
    for (int index = 0; index < kSteps * kGroups; ++index) {
      if (index + 1 < kSteps * kGroups) fetch(index + 1);
      if (index == kSteps * kGroups / 8) meanwhile();
      const int step = step_of(index);
      CUTE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint2 right = value_operand(values[index % 2], piece);
        const int first = 4 * (group_of(index) * kPieces + piece);
        CUTE_UNROLL
        for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
          const uint32_t left[] = {probs[row_tile](4 * step), probs[row_tile](4 * step + 1),
                                   probs[row_tile](4 * step + 2), probs[row_tile](4 * step + 3)};
          if (kFp8 && step == 0) acc[row_tile].restart(first);
          multiply_add<Operand>(&acc[row_tile].mma_acc(first), left, right.x, right.y);
          if (kFp8 && step == kSteps - 1) acc[row_tile].absorb(first, 4);
        }
      }
    }
  }

  // With 8-bit V, each 16 output columns come as the even ones and then the odd ones, so a lane has four adjacent
  // columns. This moves them to the lanes that hold them in the usual accumulator layout.
  CUTE_DEVICE static void in_column_order(Accumulator& sum) {
    if constexpr (!kBytes) return;
    const bool odd = lane_index() % 2, upper = lane_index() & 2;
    const int source = (lane_index() & ~3) + lane_index() % 4 / 2;
    CUTE_UNROLL
    for (int i = 0; i < kValueDim / 8; ++i) {
      float *even_columns = &sum.total()(i / 2 * 8 + i % 2 * 2), *odd_columns = even_columns + 4;
      float moved[2][2];  // [8 columns][column]
      CUTE_UNROLL
      for (int c = 0; c < 2; ++c) {
        const float* own = c ? odd_columns : even_columns;
        const float one = __shfl_sync(~0u, upper ? own[1] : own[0], source + 2 * odd);
        const float other = __shfl_sync(~0u, upper ? own[0] : own[1], source + 2 * !odd);
        moved[0][c] = odd ? other : one, moved[1][c] = odd ? one : other;
      }
      even_columns[0] = moved[0][0], even_columns[1] = moved[0][1];
      odd_columns[0] = moved[1][0], odd_columns[1] = moved[1][1];
    }
  }

 private:
  template <int kLow, int kHigh>
  CUTE_DEVICE static uint32_t pair(uint32_t word) {
    if constexpr (kUpcasts) word = upcast<Operand, Stored, kLow, kHigh>(word);
    return word;
  }

  template <class Queries, int kParts>
  CUTE_DEVICE static void load_queries(const Queries& q, int row, int column, uint32_t (&parts)[kParts][4]) {
    if constexpr (!kUpcasts) {
      q.load(parts[0], row, column);
    } else if constexpr (sizeof(Element) == 1) {
      uint32_t bytes[4];
      q.load(bytes, row, column);
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        parts[i / 2][i % 2] = pair<0, 1>(bytes[i]), parts[i / 2][i % 2 + 2] = pair<2, 3>(bytes[i]);
      }
    } else {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint2 words =
            *reinterpret_cast<const uint2*>(q.at(row + i % 2 * 8, column + i / 2 * 16, q.lane / 4, q.lane % 4 * 4));
        parts[i / 2][i % 2] = words.x, parts[i / 2][i % 2 + 2] = words.y;
      }
    }
  }

  // Returns one MMA's V operand. `words` has two groups of 8 keys for each of two vectors of columns.
  template <int kHalves>
  CUTE_DEVICE static uint2 value_operand(const uint32_t (&words)[kHalves][4], int piece) {
    const int first = kBytes ? piece / 2 * 2 : 2 * piece;
    const uint32_t upper = words[0][first], lower = words[0][first + 1];
    if constexpr (kFp8) {  // the keys 2 t, 2 t + 1, 2 t + 8 and 2 t + 9, which is how pack_probs orders them
      const uint32_t bytes = piece % 2 ? 0x7531 : 0x6420;
      return {__byte_perm(upper, lower, bytes), __byte_perm(words[1][first], words[1][first + 1], bytes)};
    }
    return piece % 2 ? uint2{pair<1, 3>(upper), pair<1, 3>(lower)} : uint2{pair<0, 2>(upper), pair<0, 2>(lower)};
  }
};

}  // namespace cutegen
