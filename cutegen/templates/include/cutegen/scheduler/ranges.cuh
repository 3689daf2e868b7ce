// Ranges of rows, and a warp-wide search among them. It is plain C++, so tests run it on the host.
#pragma once

#include "cutegen/scheduler/tile_order.cuh"

namespace cutegen {

// A half-open range.
struct Span {
  int begin, end;

  CUTEGEN_ANYWHERE int size() const { return end - begin; }
};

CUTEGEN_ANYWHERE int clamped(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

// Where each sequence lies among a tensor's rows. Invalid bounds are clamped.
struct Sequences {
  const int* bounds;  // cu_seqlens; null in a padded batch, whose sequences all have `rows` rows
  long long stride;
  int rows;
  bool lengths = false;  // `bounds` has each sequence's own length instead

  CUTEGEN_ANYWHERE Span of(int sequence) const {
    if (lengths) return {0, clamped(bounds[sequence * stride], 0, rows)};
    const int* own = bounds + sequence * stride;
    int begin = 0, end = rows;
    if (bounds) begin = own[0], end = own[stride];
    begin = clamped(begin, 0, rows);
    return {begin, clamped(end, begin, rows)};
  }
};

// The longest prefix of lanes whose values add up to no more than a limit.
struct Leading {
  int lanes, sum;
};

template <class Warp>
CUTEGEN_ANYWHERE Leading leading_within(typename Warp::PerLane& values, int limit) {
  typename Warp::PerLane through;  // each lane's value and all before it
  Warp::running_sums(values, through);
  const auto fits = [&](int lane) { return through[lane] <= limit; };
  return {Warp::count(Warp::ballot(fits)), Warp::most([&](int lane) { return fits(lane) ? through[lane] : 0; })};
}

}  // namespace cutegen
