// The decode GEMMs for heads so wide that even eight rows of Q and of the output overflow a warp's registers.
#pragma once

#include "cutegen/attention/decode_mma.cuh"

namespace cutegen {

// `Gemms` is a DecodeMma for one group of rows. Q's first kParkedSteps slices of 16 columns stay in shared memory, and
// are in registers only during a QK GEMM. One ldmatrix brings back two slices.
template <class Gemms, int kParkedSteps>
struct WideDecodeMma : Gemms {
  static_assert(kParkedSteps % 2 == 0);

  CUTE_DEVICE void park_queries(uint32_t* place) {
    this->parked = place;
    CUTE_UNROLL
    for (int i = 0; i < 2 * kParkedSteps; ++i) place[32 * i + lane_index()] = this->queries[i / 2][i % 2];
    __syncwarp();  // every lane's stores come before the warp's ldmatrix
  }

  template <int kKeys, class Stage>
  CUTE_DEVICE TransposedTile<1, kKeys> qk_gemm(Stage& stage, int copy, int first_key) {
    CUTE_UNROLL
    for (int step = 0; step < kParkedSteps; step += 2) {
      uint32_t words[4];
      load_matrices(words, this->parked + 64 * step + 4 * lane_index());
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) this->queries[step + i / 2][i % 2] = words[i];
    }
    return Gemms::template qk_gemm<kKeys>(stage, copy, first_key);
  }
};

}  // namespace cutegen
