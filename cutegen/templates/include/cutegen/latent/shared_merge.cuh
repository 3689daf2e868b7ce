// The merge of split-KV partial results, shared among the CTAs that made them.
//
// A partial result is 2 KB a row, and a long request has one from every SM. One CTA would take longer to read them than
// all took to read the keys. So each CTA waits for the others and merges a slice. The wait is bounded, because the
// others need not be resident: a CTA that gives up leaves a mark, and then the last one to leave merges every slice.
// A slice is summed in the same order whoever merges it.
#pragma once

#include "cutegen/attention/partials.cuh"

namespace cutegen {

// Synchronizes a Team of kThreads threads, and returns whether the vote of any of them is true.
template <int kThreads>
CUTE_DEVICE bool any_thread(int vote) {
  __syncwarp();
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, 1, %1, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(vote)
               : "n"(kThreads)
               : "memory");
  return vote;
}

// One word that counts the CTAs that have arrived, left, and given up. It is zero between launches. One thread of each
// CTA calls the methods, in their order.
struct Rendezvous {
  static constexpr unsigned kField = 1 << 10, kLeft = kField, kGaveUp = kField * kField;
  static constexpr int kMostParts = kField - 1;

  unsigned* word;
  int parts;

  // Publishes the CTA's partial result, which a barrier has ordered before this call.
  CUTE_DEVICE void arrive() const { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory"); }

  // Returns whether all partial results are visible, after at most `polls` round trips to L2.
  CUTE_DEVICE bool wait(int polls) const {
    CUTE_NO_UNROLL
    for (int i = 0; i < polls; ++i) {
      unsigned seen;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
      if (seen % kField == parts) return true;
    }
    return false;
  }

  // Returns a ticket for `close`. Its round trip can overlap the CTA's merge.
  CUTE_DEVICE unsigned leave(bool gave_up) const { return atomicAdd(word, kLeft + gave_up * kGaveUp); }

  // Resets the word if this CTA was the last to leave. Returns whether it must also merge the slices of the others.
  CUTE_DEVICE bool close(unsigned ticket, bool gave_up) const {
    if (ticket / kLeft % kField != parts - 1) return false;
    const bool inherits = gave_up || ticket >= kGaveUp;
    if (inherits) __threadfence();  // acquires the partial results, since every CTA arrived before it left
    atomicExch(word, 0);
    return inherits;
  }
};

// One warp's merge of a tile: some columns of one row, over all parts. With more parts, more of the lanes divide the
// parts and fewer divide the columns, so that a tile takes one round trip to L2 for up to 128 parts.
template <int kColumns>
struct MergeTile {
  static constexpr int kVectors = 4, kParts = 4;  // a lane's loads in flight are their product
  static constexpr int kWidestShift = kColumns == 512 ? 5 : 4;
  static_assert(4 * kVectors << kWidestShift == kColumns);

  const int parts;
  const int shift = max(min(kWidestShift, __clz((parts - 1) / kParts) - 27), 0);  // 2^shift lanes divide the columns

  CUTE_DEVICE int count(int rows) const { return rows << kWidestShift - shift; }
  CUTE_DEVICE int row_of(int tile) const { return tile >> kWidestShift - shift; }

  // `part_row(part)` returns the row's PartialRow in a part. `deliver(column, merged)` gets each four columns once.
  template <class PartRow, class Deliver>
  CUTE_DEVICE void merge(int tile, PartRow part_row, Deliver deliver) const {
    const int lanes = 1 << shift, ways = 32 >> shift, way = lane_index() >> shift;
    const int column = (tile * 4 * kVectors << shift) % kColumns + 4 * (lane_index() & lanes - 1);
    float sums[kVectors][4] = {}, top = kLowest, total = 0;
    CUTE_NO_UNROLL
    for (int first = 0; first < parts; first += kParts * ways) {
      float values[kParts][kVectors][4], stats[kParts][2];
      CUTE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const int part = first + i * ways + way;
        const PartialRow<kColumns>& row = part_row(part);
        load_vector(&row.running_max, stats[i], part < parts);
        CUTE_UNROLL
        for (int j = 0; j < kVectors; ++j) load_vector(row.values + column + 4 * j * lanes, values[i][j], part < parts);
      }
      const float before = top;
      CUTE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        if (first + i * ways + way >= parts) stats[i][0] = kLowest;
        top = fmaxf(top, stats[i][0]);
      }
      for (int distance = lanes; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
      const float kept = fast_exp2(before - top);
      total *= kept;
      CUTE_UNROLL
      for (int j = 0; j < 4 * kVectors; ++j) sums[j / 4][j % 4] *= kept;
      CUTE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const float factor = fast_exp2(stats[i][0] - top);
        total = fmaf(stats[i][1], factor, total);
        CUTE_UNROLL
        for (int j = 0; j < 4 * kVectors; ++j)
          sums[j / 4][j % 4] = fmaf(values[i][j / 4][j % 4], factor, sums[j / 4][j % 4]);
      }
    }
    CUTE_NO_UNROLL
    for (int distance = lanes; distance < 32; distance *= 2) {
      total += __shfl_xor_sync(~0u, total, distance);
      CUTE_UNROLL
      for (int j = 0; j < 4 * kVectors; ++j) sums[j / 4][j % 4] += __shfl_xor_sync(~0u, sums[j / 4][j % 4], distance);
    }
    if (way > 0) return;
    CUTE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      deliver(column + 4 * j * lanes, Partial{{sums[j][0], sums[j][1], sums[j][2], sums[j][3]}, top, total});
    }
  }
};

}  // namespace cutegen
