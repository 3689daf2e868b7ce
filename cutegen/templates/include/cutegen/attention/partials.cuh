// Attention over some of a row's keys, and how such parts become one.
#pragma once

#include "cutegen/attention/softmax.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// The padding makes a row whole sectors, and spreads a warp's rows over the banks.
template <int kColumns>
struct alignas(16) PartialRow {
  float values[kColumns];  // weighted, and not yet divided by `total`
  float reference, total;  // the weights are 2^(score - reference)
  float padding[6];
};

// A thread's four columns of such a row.
struct Partial {
  float values[4];
  float reference, total;

  template <class Row>
  CUTE_DEVICE void store(Row& row, int column) const {
    store_vector(row.values + column, values);
    // Two threads fill the last sector, so that a reader finds all of it in L2.
    if (column < 8) store_vector(&row.reference + column, {reference, total, 0.0f, 0.0f});
  }
};

// A thread's columns of `first` and then of `others[i * step]` for i from 1 to count - 1. Their loads are all in flight
// together.
template <int kMost>
struct Gathered {
  float values[kMost][4], weights[kMost][2];

  template <class Row>
  CUTE_DEVICE Gathered(const Row* first, const Row* others, int step, int count, int column) {
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) {
      const Row& row = part ? others[part * step] : *first;
      load_vector(row.values + column, values[part], part == 0 || part < count);
      float2 pair{minus_infinity(), 0};
      if (part == 0 || part < count) pair = *reinterpret_cast<const float2*>(&row.reference);
      weights[part][0] = pair.x, weights[part][1] = pair.y;
    }
    __syncwarp(__activemask());  // ptxas would otherwise start some of the loads only after others have ended
  }

  CUTE_DEVICE Partial merged() const {
    float tops[kMost];
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) tops[part] = weights[part][0];
    CUTE_UNROLL
    for (int i = kMost - 1; i > 0; --i) tops[i / 2] = fmaxf(tops[i / 2], tops[i]);  // as a tree
    Partial whole{{}, tops[0], 0};
    CUTE_UNROLL
    for (int part = 0; part < kMost; ++part) {
      const float factor = fast_exp2(weights[part][0] - whole.reference);
      whole.total = fmaf(weights[part][1], factor, whole.total);
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) whole.values[i] = fmaf(values[part][i], factor, whole.values[i]);
    }
    return whole;
  }
};

}  // namespace cutegen
