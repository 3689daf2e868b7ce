// Split-KV partial results, each the attention over some of a row's keys, and their merge.
#pragma once

#include "cutegen/attention/softmax.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// One row's partial result. The padding makes it whole sectors, and spreads a warp's rows over the banks.
template <int kColumns>
struct alignas(16) PartialRow {
  float values[kColumns];    // P V, not yet divided by `total`
  float running_max, total;  // P is 2^(score - running_max), and `total` is its row sum
  float padding[6];
};

// A thread's four columns of a PartialRow.
struct Partial {
  float values[4];
  float running_max, total;

  template <class Row>
  CUTE_DEVICE void store(Row& row, int column) const {
    store_vector(row.values + column, values);
    // Two threads fill the last sector, so that a reader finds all of it in L2.
    if (column < 8) store_vector(&row.running_max + column, {running_max, total, 0.0f, 0.0f});
  }
};

// Loads a thread's columns of `first` and of `others[i * step]` for i from 1 to count - 1, all in flight together.
template <int kMost>
struct Gathered {
  float values[kMost][4], stats[kMost][2];

  template <class Row>
  CUTE_DEVICE Gathered(const Row* first, const Row* others, int step, int count, int column) {
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) {
      const Row& row = part ? others[part * step] : *first;
      load_vector(row.values + column, values[part], part == 0 || part < count);
      float2 pair{minus_infinity(), 0};
      if (part == 0 || part < count) pair = *reinterpret_cast<const float2*>(&row.running_max);
      stats[part][0] = pair.x, stats[part][1] = pair.y;
    }
    __syncwarp(__activemask());  // ptxas would otherwise start some of the loads only after others have ended
  }

  CUTE_DEVICE Partial merged() const {
    float tops[kMost];
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) tops[part] = stats[part][0];
    CUTE_UNROLL
    for (int i = kMost - 1; i > 0; --i) tops[i / 2] = fmaxf(tops[i / 2], tops[i]);  // as a tree
    Partial whole{{}, tops[0], 0};
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) {
      const float factor = fast_exp2(stats[part][0] - whole.running_max);
      whole.total = fmaf(stats[part][1], factor, whole.total);
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) whole.values[i] = fmaf(values[part][i], factor, whole.values[i]);
    }
    return whole;
  }
};

}  // namespace cutegen
