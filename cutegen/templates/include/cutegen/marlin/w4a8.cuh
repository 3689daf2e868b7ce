// W4A8: 4-bit weights times 8-bit activations.
//
// The codes, minus their zero points, become 8-bit values exactly. Each quantization group is multiplied separately,
// then scaled and added to the fp32 accumulators. A packed word holds columns 2t, 2t + 8, 2t + 1 and 2t + 9 of 16,
// where the 8-bit operand has 4t to 4t + 3, so the quantizer writes the activations' columns in that order.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/marlin/dequantize.cuh"

namespace cutegen {

constexpr uint32_t kByteSigns = 0x80808080;

// Returns a channel's four int4 codes minus their zero point, as Bytes. `both` has the two channels' zero points. As
// e4m3, the bytes 0 to 15 are themselves times 2^-9.
template <class Byte, bool kHasZeros>
CUTE_DEVICE uint32_t centered_codes(uint32_t word, uint32_t both, int channel) {
  const uint32_t own = word >> 4 * channel & 0x0f0f0f0f, zeros = (both >> 4 * channel & 15) * 0x01010101;
  const uint32_t raised = own + (kByteSigns - zeros);  // a byte's top bit says that its difference is not negative
  if constexpr (cute::is_same_v<Byte, int8_t>) return raised ^ kByteSigns;
  const uint32_t not_negative = kHasZeros ? raised : channel ? word : word << 4;  // a code's top bit says so too
  uint32_t values;  // ~not_negative & kByteSigns | magnitudes
  asm("lop3.b32 %0, %1, %2, %3, 0xae;"
      : "=r"(values)
      : "r"(not_negative), "r"(kByteSigns), "r"(__vabsdiffu4(own, zeros)));
  return values;
}

// One thread's view of one packed block, for mma.sync.
template <class Byte, class Format>
struct Weights8Bit {
  static constexpr bool kIntegers = cute::is_same_v<Byte, int8_t>;
  static constexpr int kSteps = 4, kGroupSteps = Format::kGroup ? Format::kGroup / 32 : kSteps,
                       kGroups = kSteps / kGroupSteps;
  // A factor that is left for the epilogue.
  static constexpr float kUnit = kIntegers || Format::kCode == Code::kMxfp4 ? 1 : 512;

  const uint8_t* block;
  const int pair;  // the thread's pair of channels
  uint32_t operands[kSteps][4];

  CUTE_DEVICE Weights8Bit(const uint8_t* block, int thread) : block(block), pair(thread / 4) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto words = reinterpret_cast<const Vector<uint32_t, 4>*>(block)[128 * half + thread];
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int step = 2 * half + i / 4, channel = i % 2;
        const uint32_t zeros =
            Format::kZeros == Zeros::kInt ? block[Format::kZeroOffset + pair * kGroups + step / kGroupSteps] : 0x88;
        operands[step][i % 4] = bytes_of(words.value[i / 2], zeros, channel);
        asm volatile("" : "+r"(operands[step][i % 4])::"memory");  // no MMA starts between these
      }
    }
  }

  // Multiplies the block by the first `count` tokens with mma.sync, and adds the result to the accumulators.
  template <class Tokens, int kCount>
  CUTE_DEVICE void multiply(const Tokens& tokens, int count, float (&acc)[kCount]) const {
    using Mma = Mma8Bit<Byte>;
    typename Mma::Left left[kSteps];
    float2 scales[kGroups];
    CUTE_UNROLL
    for (int step = 0; step < kSteps; ++step) left[step] = Mma::weights(operands[step]);
    CUTE_UNROLL
    for (int group = 0; group < kGroups; ++group) scales[group] = scales_of(group);
    CUTE_UNROLL
    for (int piece = 0; piece < kCount / 4; ++piece) {
      if (piece > 0 && piece % 2 == 0 && 8 * piece >= count) break;
      uint32_t words[2][4];
      tokens.load_two_steps(words[0], 8 * piece, 0), tokens.load_two_steps(words[1], 8 * piece, 64);
      CUTE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        typename Mma::Sum partial[4] = {};
        CUTE_UNROLL
        for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
          Mma::add(partial, left[step], Mma::tokens(words[step / 2][step % 2 * 2], words[step / 2][step % 2 * 2 + 1]));
        }
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          add_scaled(acc[4 * piece + i], partial[i], i / 2 ? scales[group].y : scales[group].x);
        }
      }
    }
  }

 private:
  // As e4m3, e2m1's bits are its value times 2^-6.
  CUTE_DEVICE static uint32_t bytes_of(uint32_t word, uint32_t zeros, int channel) {
    const uint32_t codes = word >> 4 * channel & 0x0f0f0f0f;
    if constexpr (Format::kCode == Code::kMxfp4) return codes * (1 << 2) & 0x1c1c1c1c | codes << 4 & kByteSigns;
    return centered_codes<Byte, Format::kZeros == Zeros::kInt>(word, zeros, channel);
  }

  CUTE_DEVICE float2 scales_of(int group) const {
    const int index = pair * kGroups + group;
    if constexpr (Format::kCode == Code::kMxfp4) {  // the packer has put the largest at 2^126
      const uchar2 exponents = reinterpret_cast<const uchar2*>(block + Format::kScaleOffset)[index];
      return {__uint_as_float(exponents.x << 23) * 0x1p-120f, __uint_as_float(exponents.y << 23) * 0x1p-120f};
    }
    return Format::kGroup ? __half22float2(reinterpret_cast<const __half2*>(block + Format::kScaleOffset)[index])
                          : float2{1, 1};
  }
};

}  // namespace cutegen
