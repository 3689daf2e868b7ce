// W4A8 on wgmma: the conversion of a packed block to 8-bit operands, one step of 32 columns at a time, so that a main
// loop can convert some steps while the wgmmas of others run.
#pragma once

#include "cutegen/marlin/w4a8.cuh"

namespace cutegen {

// For each stored MXFP4 scale, the eight magnitudes of e2m1 times that scale, in e5m2. They are exact for scales down
// to 2^-28 times the matrix's largest.
struct ScaledMagnitudes {
  static constexpr int kLargest = 13;  // the largest scale's exponent, at which 6 still fits

  uint2 of_scale[256];

  // Each of 256 threads calls this.
  CUTE_DEVICE void fill(int scale) {
    const float factor = __uint_as_float(max(scale - 253 + kLargest + 127, 0) << 23);
    const auto pair = [&](float low, float high) { return pack_pair<cutlass::half_t>(low * factor, high * factor); };
    // An e5m2 is the high byte of an fp16.
    of_scale[scale] = {__byte_perm(pair(0, 0.5f), pair(1, 1.5f), 0x7531), __byte_perm(pair(2, 3), pair(4, 6), 0x7531)};
  }
};

// One thread's view of one packed block. Steps are taken in order, and each is a constant after unrolling. MXFP4's
// scales go into the 8-bit values, which are e5m2, so that the whole block is one group.
template <class Byte, class Format>
struct Converter8Bit {
  static constexpr bool kIntegers = cute::is_same_v<Byte, int8_t>, kFoldsScales = Format::kCode == Code::kMxfp4;
  static constexpr int kSteps = 4, kGroupSteps = Format::kGroup && !kFoldsScales ? Format::kGroup / 32 : kSteps,
                       kGroups = kSteps / kGroupSteps;
  // A factor that is left for the epilogue.
  static constexpr float kUnit = kFoldsScales ? 1.0f / (1 << ScaledMagnitudes::kLargest) : kIntegers ? 1 : 512;
  using Sum = cute::conditional_t<kIntegers, uint32_t, float>;

  const uint8_t* block;
  int thread;                          // in the warpgroup
  const ScaledMagnitudes* magnitudes;  // for MXFP4
  Vector<uint32_t, 4> codes;
  Vector<uint32_t, 2> scale_bytes;

  CUTE_DEVICE void operand(int step, uint32_t (&registers)[4]) {
    if (step % 2 == 0) codes = read<Vector<uint32_t, 4>>(0, step / 2 * 128 + thread);
    if (kFoldsScales && step == 0) scale_bytes = read<Vector<uint32_t, 2>>(Format::kScaleOffset, thread / 4);
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = codes.value[step % 2 * 2 + i / 2];
      registers[i] = kFoldsScales ? looked_up(word, step, i % 2) : centered(word, step, i % 2);
      cute::warpgroup_fence_operand(registers[i]);
    }
  }

  // Returns the factors by which a group's partial results are promoted, for both channels.
  CUTE_DEVICE float2 scales_of(int group) const {
    if constexpr (kFoldsScales || !Format::kGroup) return {1, 1};
    return __half22float2(read<__half2>(Format::kScaleOffset, thread / 4 * kGroups + group));
  }

  CUTE_DEVICE static float value_of(Sum sum) { return kIntegers ? float(int(sum)) : float(sum); }

 private:
  template <class Item>
  CUTE_DEVICE Item read(int offset, int index) const {
    return reinterpret_cast<const Item*>(block + offset)[index];
  }

  // Returns a channel's four MXFP4 codes times their scale.
  CUTE_DEVICE uint32_t looked_up(uint32_t word, int step, int channel) const {
    const uint32_t stride = uint32_t(sizeof(uint2)) << 8 * (step % 2 * 2 + channel);  // in the scale's own byte
    const uint32_t address = __dp4a(scale_bytes.value[step / 2], stride, cute::cast_smem_ptr_to_uint(magnitudes));
    const uint2 table = *static_cast<const uint2*>(__cvta_shared_to_generic(address));
    // The multiplication joins each two of the channel's magnitudes in an odd byte, to select from the table.
    const uint32_t joined = (word & 0x07070707 << 4 * channel) * (0x110 >> 4 * channel);
    uint32_t values;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(values) : "r"(table.x), "r"(table.y), "r"(__byte_perm(joined, 0, 0x31)));
    return mask_and_set(channel ? word : word << 4, kByteSigns, values);
  }

  CUTE_DEVICE uint32_t centered(uint32_t word, int step, int channel) const {
    constexpr bool kHasZeros = Format::kZeros == Zeros::kInt;
    const uint32_t both =
        kHasZeros ? read<uint8_t>(Format::kZeroOffset, thread / 4 * kGroups + step / kGroupSteps) : 0x88;
    return centered_codes<Byte, kHasZeros>(word, both, channel);
  }
};

}  // namespace cutegen
