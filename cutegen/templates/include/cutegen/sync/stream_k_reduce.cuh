// The stream-K fix-up: reduces a tile's splits through a workspace, in the order of K. The last CTA to finish its split
// does the reduction, so no CTA waits for another.
#pragma once

#include "cutegen/scheduler/stream_k.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// A thread has up to kLoads loads of 16 bytes in flight.
template <int kThreads, int kLoads = 8>
struct StreamKReduce {
  float* workspace;  // [slot, piece, sub-tile, thread, 4]
  unsigned* counters;

  // The CTA's first kThreads threads call this. It returns whether their first `pieces` now hold the whole tile's
  // result.
  template <int kSubTiles, int kValues>
  CUTE_DEVICE bool complete(TileSplit part, float (&acc)[kSubTiles][kValues], int pieces) const {
    constexpr int kVectors = kSubTiles * kValues / 4, kSlot = kVectors * kThreads;
    // The loads of kGroup vectors of kParts splits are in flight together.
    constexpr int kGroup = kVectors % kLoads ? kVectors / kSubTiles : kLoads;
    constexpr int kParts = kGroup < kLoads ? kLoads / kGroup : 1;
    if (part.parts == 1) return true;
    float4* slots = reinterpret_cast<float4*>(workspace) + part.first_slot * kSlot + threadIdx.x;
    const auto acc_of = [&](int vector) { return &acc[vector % kSubTiles][vector / kSubTiles * 4]; };
    // The first addition commutes, so either of its terms can stay in registers without changing the result.
    const int kept = part.own < 2 ? part.own : -1;
    CUTE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float* sum = acc_of(vector);
      if (vector / kSubTiles < pieces) slots[part.own * kSlot + vector * kThreads] = {sum[0], sum[1], sum[2], sum[3]};
      if (kept < 0) sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    if (!Team<kThreads>::arrives_last(counters + part.counter, part.parts)) return false;
    CUTE_UNROLL
    for (int first = 0; first < kVectors; first += kGroup) {
      CUTE_NO_UNROLL
      for (int done = 0; done < part.parts && first / kSubTiles < pieces; done += kParts) {
        CUTE_UNROLL
        for (int i = 0; i < kGroup * kParts; ++i) {
          const int vector = first + i % kGroup, other = done + i / kGroup;
          float4 share{};
          if (vector / kSubTiles < pieces && other < part.parts && other != kept) {
            share = slots[other * kSlot + vector * kThreads];
          }
          float* sum = acc_of(vector);
          sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
        }
      }
    }
    return true;
  }
};

}  // namespace cutegen
