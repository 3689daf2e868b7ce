// mma.sync on fragments that come straight from global memory, for small weights that stay in registers.
//
// Lane l loads the run at column 8 * (l % 4) of row l / 4, so a warp covers 8 rows by 32 columns. That is not the order
// of K in an MMA's fragments, but both operands share it, so the sums are right.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/fusion/runs.cuh"

namespace cutegen {

constexpr int kStepColumns = 4 * kRunColumns;
constexpr int kPieceTokens = 8;

// A warp's 8 rows of kSteps * 32 columns.
template <int kSteps>
struct Rows {
  Run runs[kSteps];

  // `row` is the start of this lane's row. Zeros stand for a row that is absent, and for the columns past `end`.
  template <class T>
  CUTE_DEVICE void load(const T* row, bool is_present, int begin, int end) {
    CUTE_UNROLL
    for (int step = 0, column = begin + lane_index() % 4 * kRunColumns; step < kSteps; ++step, column += kStepColumns) {
      runs[step] = load_run(row + column, is_present && column < end);
    }
  }
};

// Returns 16 weight rows times 8 tokens. A lane gets tokens 2 * (l % 4) and the next: x and y for row l / 4 of
// `weights[0]`, and z and w for that of `weights[1]`.
template <class T, int kSteps>
CUTE_DEVICE float4 multiply_rows(const Rows<kSteps> (&weights)[2], const Rows<kSteps>& tokens) {
  float sums[2][4] = {};
  CUTE_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const auto &near = weights[0].runs[step].value, &far = weights[1].runs[step].value;
    const auto& right = tokens.runs[step].value;
    multiply_add<T>(sums[0], {near[0], far[0], near[1], far[1]}, right[0], right[1]);
    multiply_add<T>(sums[1], {near[2], far[2], near[3], far[3]}, right[2], right[3]);
  }
  return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
}

}  // namespace cutegen
