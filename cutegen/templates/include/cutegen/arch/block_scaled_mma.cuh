// sm120's block-scaled mma.sync, which multiplies each operand by a scale for every 32 or 16 columns.
//
// The operands have the fragments of arch/mma.cuh. In each quad of lanes, lane 0 gives the scales of A's upper row and
// of B's column, and lane 1 those of A's lower row. The bytes of a scale register run along K.
// As in CUTLASS, the kernels give the quad's other lanes copies of those scales.
#pragma once

#include <cute/arch/mma_sm120.hpp>

#include "cutegen/arch/mma.cuh"

namespace cutegen {

constexpr uint32_t kScaleOfOne = 127;  // as a ue8m0

// Kind mxf8f6f4: 32 columns of A times FP8. A code takes a byte, of which an e2m1 fills bits 2 to 5.
template <class A>
using MmaMxf8 =
    cute::SM120::BLOCKSCALED::SM120_16x8x32_TN_VS<A, cutlass::float_e4m3_t, float, cutlass::float_ue8m0_t, 32>;

// Kind mxf4nvf4: 64 columns of e2m1 on both sides, with a ue8m0 for every 32 (MXFP4) or a ue4m3 for every 16 (NVFP4).
template <int kGroup>
using MmaFp4 = cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<
    cutlass::float_e2m1_t, cutlass::float_e2m1_t, float,
    cute::conditional_t<kGroup == 32, cutlass::float_ue8m0_t, cutlass::float_ue4m3_t>, kGroup>;

// Issues one MMA that accumulates into the four values at `piece`. It takes as many scale bytes as the atom has.
template <class Atom>
CUTE_DEVICE void multiply_add_scaled(float* piece, const uint32_t (&left)[4], uint32_t near, uint32_t far,
                                     uint32_t left_scales = kScaleOfOne, uint32_t right_scales = kScaleOfOne) {
  Atom::fma(piece[0], piece[1], piece[2], piece[3], left[0], left[1], left[2], left[3], near, far, piece[0], piece[1],
            piece[2], piece[3], left_scales, right_scales);
}

// FP8 MMA steps whose hardware scales are all 1, with the interface of Mma8Bit. GeForce cards are reported to run the
// plain FP8 instruction at half the rate of this one when it accumulates in fp32.
struct MmaUnitScales : Mma8Bit<cutlass::float_e4m3_t> {
  CUTE_DEVICE static void add(float (&piece)[4], const Left& left, const Right& right) {
    multiply_add_scaled<MmaMxf8<cutlass::float_e4m3_t>>(piece, left.words[0], right.words[0][0], right.words[0][1]);
  }
};

}  // namespace cutegen
