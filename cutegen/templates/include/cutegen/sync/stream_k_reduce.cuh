// Adds up the parts of a tile through a workspace, in the order of K. The last CTA to end its part does it, so no
// CTA waits for another.
#pragma once

#include "cutegen/scheduler/stream_k.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

template <int kThreads>
struct StripeSum {
  float* workspace;  // [slot, piece, slab, thread, 4]
  unsigned* counters;

  // The CTA's first kThreads threads call this. It returns whether their first `pieces` are now the whole tile's.
  template <int kSlabs, int kValues>
  CUTE_DEVICE bool complete(Part part, float (&sums)[kSlabs][kValues], int pieces) const {
    constexpr int kVectors = kSlabs * kValues / 4, kSlot = kVectors * kThreads;
    constexpr int kGroup = kVectors % 8 ? kVectors / kSlabs : 8, kParts = kGroup < 8 ? 8 / kGroup : 1;  // whose loads are in flight
    if (part.parts == 1) return true;
    float4* slots = reinterpret_cast<float4*>(workspace) + part.first_slot * kSlot + threadIdx.x;
    const auto sum_of = [&](int vector) { return &sums[vector % kSlabs][vector / kSlabs * 4]; };
    CUTE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float* sum = sum_of(vector);
      if (vector / kSlabs < pieces) slots[part.own * kSlot + vector * kThreads] = {sum[0], sum[1], sum[2], sum[3]};
      sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    if (!Team<kThreads>::arrives_last(counters + part.counter, part.parts)) return false;
    CUTE_UNROLL
    for (int first = 0; first < kVectors; first += kGroup) {
      CUTE_NO_UNROLL
      for (int done = 0; done < part.parts && first / kSlabs < pieces; done += kParts) {
        CUTE_UNROLL
        for (int i = 0; i < kGroup * kParts; ++i) {
          const int vector = first + i % kGroup, other = done + i / kGroup;
          float4 share{};
          if (vector / kSlabs < pieces && other < part.parts) share = slots[other * kSlot + vector * kThreads];
          float* sum = sum_of(vector);
          sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
        }
      }
    }
    return true;
  }
};

}  // namespace cutegen
