// The stream-K fix-up for large tiles, in which each warpgroup reduces its own accumulators. The last warpgroup to
// finish its split adds the others' in the order of K, so none waits for another CTA.
//
// StreamKReduce counts whole CTAs instead, and keeps fewer loads in flight, for kernels with few spare registers.
#pragma once

#include "cutegen/arch/warp.cuh"
#include "cutegen/scheduler/stream_k.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

struct WarpgroupFixup {
  float* workspace;    // [slot, warpgroup of the cluster, vector, thread, 4]
  unsigned* counters;  // [counter, warpgroup of the cluster]
  int index, count;    // this warpgroup's place among those of its cluster
  int barrier;         // its named barrier

  // Returns whether the first `pieces` of the accumulators now hold the whole tile's result.
  template <int kSubTiles, int kValues>
  CUTE_DEVICE bool complete(TileSplit part, float (&acc)[kSubTiles][kValues], int pieces) const {
    constexpr int kVectors = kSubTiles * kValues / 4;
    // The loads of kGroup vectors of kParts splits are in flight together.
    constexpr int kGroup = kVectors < 16 ? kVectors : 16, kParts = kVectors < 32 ? 32 / kVectors : 1;
    static_assert(kVectors % kGroup == 0);
    part.parts = uniform(part.parts), part.own = uniform(part.own);
    if (part.parts == 1) return true;
    const int slot_vectors = count * kVectors * 128;
    float4* slots = reinterpret_cast<float4*>(workspace) + part.first_slot * slot_vectors + index * kVectors * 128 +
                    threadIdx.x % 128;
    unsigned* counter = counters + part.counter * count + index;
    const auto acc_of = [&](int vector) { return &acc[vector % kSubTiles][vector / kSubTiles * 4]; };
    // Addition commutes, so either of the first two splits can start the sum from its registers. A large one then need
    // not store them if the others have already arrived.
    const bool starts_sum = part.own < 2;
    if (!(kVectors > 8 && starts_sum && others_have_arrived(counter, part.parts))) {
      CUTE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const float* own = acc_of(vector);
        if (vector / kSubTiles < pieces) {
          __stcg(slots + part.own * slot_vectors + vector * 128, {own[0], own[1], own[2], own[3]});
        }
      }
      if (!arrives_last(counter, part.parts)) return false;
    }
    CUTE_UNROLL
    for (int i = 0; i < kSubTiles * kValues; ++i) {
      if (!starts_sum) acc[i / kValues][i % kValues] = -0.0f;
    }
    const int others = part.parts - starts_sum;
    CUTE_NO_UNROLL
    for (int done = 0; done < others; done += kParts) {
      CUTE_UNROLL
      for (int first = 0; first < kVectors; first += kGroup) {
        if (first / kSubTiles >= pieces) break;
        float4 shares[kParts][kGroup];
        CUTE_UNROLL
        for (int i = 0; i < kParts * kGroup; ++i) {
          const int vector = first + i % kGroup, rank = done + i / kGroup;
          const int other = rank + (starts_sum && rank >= part.own);
          float4& share = shares[i / kGroup][i % kGroup] = {-0.0f, -0.0f, -0.0f, -0.0f};
          const float4* slot = slots + other * slot_vectors;
          if (rank < others && vector / kSubTiles < pieces) share = __ldcg(slot + vector * 128);
        }
        CUTE_UNROLL
        for (int i = 0; i < kParts * kGroup; ++i) {
          const float4 share = shares[i / kGroup][i % kGroup];
          float* sum = acc_of(first + i % kGroup);
          sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
        }
      }
    }
    return true;
  }

 private:
  // Returns whether any thread of the warpgroup passed true.
  CUTE_DEVICE bool any(int value) const {
    __syncwarp();
    return uniform(any_at_barrier<128>(barrier, value));
  }

  // If either of these returns true, the warpgroup sees what the others stored, and the counter is zero again.
  CUTE_DEVICE bool others_have_arrived(unsigned* counter, int parts) const {
    unsigned before = 0;
    if (threadIdx.x % 128 == 0) {
      asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, 0;"
                   : "=r"(before)
                   : "l"(counter), "r"(parts - 1)
                   : "memory");
    }
    return any(before == parts - 1);
  }

  CUTE_DEVICE bool arrives_last(unsigned* counter, int parts) const {
    any(false);  // the whole warpgroup's stores are ahead of the release
    unsigned before = 0;
    if (threadIdx.x % 128 == 0) before = count_arrival(counter, parts);
    return any(before == parts - 1);
  }
};

}  // namespace cutegen
