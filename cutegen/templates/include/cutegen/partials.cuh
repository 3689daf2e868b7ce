// Attention over some of a row's keys, and how such parts become one.
#pragma once

#include "cutegen/softmax.cuh"
#include "cutegen/team.cuh"

namespace cutegen {

// The padding also spreads a warp's eight rows over the banks.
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
    if (column == 0) store_vector(&row.reference, {reference, total});
  }
};

// Merges `first` and then `others[i * step]` for i from 1 to count - 1, with all their loads in flight together.
template <int kMost, class Row>
CUTE_DEVICE Partial merged(const Row* first, const Row* others, int step, int count, int column) {
  float values[kMost][4], weights[kMost][2];
  CUTE_UNROLL
  for (int part = 0; part < kMost; ++part) {
    const Row& row = part ? others[part * step] : *first;
    load_vector(row.values + column, values[part], part < count);
    load_vector(&row.reference, weights[part], part < count);
  }
  __syncwarp(__activemask());  // ptxas would otherwise start some of the loads only after others have ended
  Partial whole{{}, weights[0][0], 0};
  CUTE_UNROLL
  for (int part = 1; part < kMost; ++part) whole.reference = fmaxf(whole.reference, part < count ? weights[part][0] : kLowest);
  CUTE_UNROLL
  for (int part = 0; part < kMost; ++part) {
    const float factor = part < count ? fast_exp2(weights[part][0] - whole.reference) : 0;
    whole.total = fmaf(weights[part][1], factor, whole.total);
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) whole.values[i] = fmaf(values[part][i], factor, whole.values[i]);
  }
  return whole;
}

}  // namespace cutegen
