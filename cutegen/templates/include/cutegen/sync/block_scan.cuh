// A prefix sum over a CTA's threads, with one barrier.
#pragma once

#include "cutegen/arch/warp.cuh"

namespace cutegen {

struct PrefixSum {
  int before, total;  // over the earlier threads, and over all
};

template <int kWarps>
struct BlockScan {
  static_assert(kWarps <= 32);

  // 2 x 32 words of shared memory. Calls alternate between the halves, so a call's barrier also protects the half that
  // the previous call read.
  int* warp_sums;
  int half = 0;

  CUTE_DEVICE PrefixSum operator()(int value) {
    const int lane = lane_index(), warp = threadIdx.x / 32, inclusive = warp_prefix_sum(value);
    int* sums = warp_sums + half;
    half ^= 32;
    if (lane == 31) sums[warp] = inclusive;
    __syncthreads();  // every warp's sum is written
    const int sum = lane < kWarps ? sums[lane] : 0;
    return {__reduce_add_sync(~0u, lane < warp ? sum : 0) + inclusive - value, __reduce_add_sync(~0u, sum)};
  }
};

}  // namespace cutegen
