// Reading a row of logits, and marking those above a floor in a bitmap that several CTAs may share.
#pragma once

#include "cutegen/arch/tensors.cuh"
#include "cutegen/sync/block_scan.cuh"

namespace cutegen {

CUTE_DEVICE float minus_infinity() { return __int_as_float(0xff800000); }

// Reads groups of four adjacent logits. Group g starts at `offset_of(g)`, which is a multiple of 4. The groups from
// `groups` on, and the offsets from `reach` on, give -inf. With `inside`, the groups in use all end within `reach`.
template <int kGroups, class OffsetOf>
CUTE_DEVICE void load_groups(float (&values)[kGroups][4], const float* row, int groups, int reach, bool inside,
                             OffsetOf offset_of) {
  if (inside && reinterpret_cast<uint64_t>(row) % 16 == 0) {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      float4 four = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
      if (g < groups) four = *reinterpret_cast<const float4*>(row + offset_of(g));
      values[g][0] = four.x, values[g][1] = four.y, values[g][2] = four.z, values[g][3] = four.w;
    }
  } else {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const int offset = offset_of(g), left = g < groups ? reach - offset : 0;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) values[g][i] = i < left ? row[offset + i] : minus_infinity();
    }
  }
}

constexpr int kWarpFilterKeys = 32 * 32;

// A warp writes one bit for each of the next kWarpFilterKeys logits, of which `count` exist: whether it exceeds
// `floor`.
CUTE_DEVICE void mark_above(uint32_t* words, const float* logits, int count, float floor) {
  const int lane = fresh_lane();
  float values[8][4];
  load_groups(values, logits + 4 * lane, 8, count - 4 * lane, count >= kWarpFilterKeys, [](int g) { return 128 * g; });
  uint32_t bits = 0;
  CUTE_UNROLL
  for (int i = 0; i < 32; ++i) {
    if (values[i / 4][i % 4] > floor) bits |= 1u << i;
  }
  // Nibble g of a lane belongs to word 4 g + lane / 8, so each eight lanes transpose their 8 x 8 nibbles.
  CUTE_UNROLL
  for (int distance = 4; distance > 0; distance /= 2) {
    const uint32_t low = distance == 4 ? 0x0000ffff : distance == 2 ? 0x00ff00ff : 0x0f0f0f0f;
    const uint32_t other = __shfl_xor_sync(~0u, bits, distance);
    bits =
        lane & distance ? (bits & ~low) | (other >> 4 * distance & low) : (bits & low) | (other & low) << 4 * distance;
  }
  words[lane % 8 * 4 + lane / 8] = bits;
}

// Returns whether this CTA is the last of `ctas` to arrive, and so sees what all of them wrote before their last
// barrier. The counter wraps back to zero.
CUTE_DEVICE bool arrives_last(int* counter, int ctas) {
  int earlier = -1;
  if (fresh_thread() == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(ctas - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == ctas - 1);
}

}  // namespace cutegen
