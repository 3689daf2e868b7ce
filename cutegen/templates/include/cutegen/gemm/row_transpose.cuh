// The store of accumulators that came from tensor memory, where each thread has one row of the output. A warp passes
// them through its own box in shared memory, so that adjacent lanes then hold adjacent columns and accesses coalesce.
#pragma once

#include "cutegen/arch/convert.cuh"
#include "cutegen/arch/warp.cuh"

namespace cutegen {

template <class Staging>
struct RowTranspose {
  using Staged = typename Staging::Element;
  static constexpr int kColumns = Staging::kColumns, kVector = 16 / sizeof(Staged);
  static constexpr int kRowLanes = kColumns / kVector, kPassRows = 32 / kRowLanes, kPasses = kRowLanes;
  static_assert(Staging::kRows == 32);

  int own_row, own_column;  // of the lane's first vector; each later one is kPassRows further down
  uint4 vectors[kPasses];

  // A whole warp calls this, each lane with kColumns values of its row.
  CUTE_DEVICE RowTranspose(Staging& staging, int warp, const float* values) {
    const int lane = fresh_lane();
    own_row = lane / kRowLanes, own_column = lane % kRowLanes * kVector;
    __syncwarp();  // every lane has read the box's previous values
    CUTE_UNROLL
    for (int column = 0; column < kColumns; column += kVector) {
      float vector[kVector];
      CUTE_UNROLL
      for (int i = 0; i < kVector; ++i) vector[i] = values[column + i];
      store_vector(staging.at(lane, column, warp), vector);
    }
    __syncwarp();
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto words = *reinterpret_cast<const Vector<uint32_t, 4>*>(staging.at(row_of(pass), own_column, warp));
      vectors[pass] = {words.value[0], words.value[1], words.value[2], words.value[3]};
    }
  }

  // Stores the first `rows` rows at (row, column), up to the output's `columns`.
  CUTE_DEVICE void store(const Strided<Staged, 2>& out, int row, int column, int rows, int columns) const {
    column += own_column;
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      auto* target = reinterpret_cast<uint4*>(out.at(row + row_of(pass), 0) + column);
      if (row_of(pass) < rows && column < columns) *target = vectors[pass];
    }
  }

  // Stores a box of fp32 values after `finish(values, row, column, inside)` has changed each four of them. No store
  // comes before its loads, so that they are in flight together.
  template <class T, class Finish>
  CUTE_DEVICE void store(const Strided<T, 2>& out, int row, int column, int rows, int columns, Finish finish) const {
    static_assert(cute::is_same_v<Staged, float>);
    column += own_column;
    const auto inside = [&](int pass) { return row_of(pass) < rows && column < columns; };
    float values[kPasses][4];
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint4 words = vectors[pass];
      values[pass][0] = __uint_as_float(words.x), values[pass][1] = __uint_as_float(words.y);
      values[pass][2] = __uint_as_float(words.z), values[pass][3] = __uint_as_float(words.w);
      finish(values[pass], row + row_of(pass), column, inside(pass));
    }
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (inside(pass)) store_vector(out.at(row + row_of(pass), 0) + column, values[pass]);
    }
  }

 private:
  CUTE_DEVICE int row_of(int pass) const { return own_row + pass * kPassRows; }
};

}  // namespace cutegen
