// Dequantization of a packed block in shared memory into the tensor cores' register operand.
//
// A thread's operand for one step of 16 columns is four registers of two values. Even registers belong to the first
// channel of its pair, odd ones to the second.
#pragma once

#include "cutegen/arch/pair.cuh"

namespace cutegen {

enum class Code { kInt4, kInt8, kFp8, kMxfp4, kNvfp4, kMxfp8 };
enum class Zeros { kNone, kInt, kFloat };

// Returns the bits of `ones` where the mask is set, and those of `zeros` elsewhere, in one lop3.
CUTE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
}

// One thread's view of one packed block. Format gives kCode, kZeros, kGroup (0 without group scales, 1 for act-order,
// where each column looks its group up) and the block's kScaleOffset and kZeroOffset. Steps are taken in order, and
// each is a constant after unrolling.
template <class T, class Format>
struct Dequantizer {
  using P = Pair<T>;
  static constexpr Code kCode = Format::kCode;
  static constexpr bool kFp8 = kCode == Code::kFp8 || kCode == Code::kMxfp8;
  static constexpr bool kByteScales = kCode == Code::kMxfp4 || kCode == Code::kNvfp4 || kCode == Code::kMxfp8;
  static constexpr int kBits = kCode == Code::kInt8 || kFp8 ? 8 : 4;
  static constexpr int kVectorSteps = 16 / kBits;
  static constexpr int kGroupSteps = Format::kGroup > 1 ? Format::kGroup / 16 : 8, kGroups = 8 / kGroupSteps;
  // An integer ORed into this number's mantissa is added to it exactly.
  static constexpr uint32_t kMagic = P::power_of_two(P::kMantissa);
  static constexpr uint32_t kMagicFloat = 0x4b000000;
  static constexpr int kCenter = 1 << kBits - 1;
  // A bf16 whose high byte is zero equals its low byte times 2^-133. So either nibble of that byte is a number where it
  // lies, and needs neither a shift nor an exponent. The scale makes up for all but a factor of kUnit, which the
  // epilogue applies.
  static constexpr bool kInPlace = kCode == Code::kInt4 && !P::kHalf && Format::kGroup != 1;
  static constexpr float kUnit = kInPlace ? 0x1p13f : 1;
  static constexpr uint32_t kInPlaceScales = P::power_of_two(120) & 0xffff | P::power_of_two(116) << 16;

  const uint8_t* block;
  const uint8_t* groups;  // each column's row in the window of the scale table, which follows the codes
  int thread;             // in the warpgroup
  Vector<uint32_t, 4> codes;
  Vector<uint32_t, kByteScales ? (kGroups + 1) / 2 : 1> scale_bytes;
  uint32_t scales, shifts;  // of both channels
  uint32_t zero[2];         // per channel, as an integer

  CUTE_DEVICE void operand(int step, uint32_t (&registers)[4]) {
    if (step % kVectorSteps == 0) codes = read<Vector<uint32_t, 4>>(0, step / kVectorSteps * 128 + thread);
    if (Format::kGroup != 1 && step % kGroupSteps == 0) load_group(step / kGroupSteps);
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = codes.value[step % kVectorSteps * (kBits / 4) + (kBits == 8 ? i / 2 : 0)];
      if constexpr (Format::kGroup == 1) {
        registers[i] = looked_up(word, i, reinterpret_cast<const uint32_t*>(groups)[thread % 4 * 8 + step]);
      } else if constexpr (kInPlace) {
        registers[i] = in_place(word, i);
      } else {
        registers[i] = scaled(unscaled(word, i, zero[i % 2], zero[i % 2]), i % 2);
      }
    }
  }

 private:
  template <class Item>
  CUTE_DEVICE Item read(int offset, int index) const {
    return reinterpret_cast<const Item*>(block + offset)[index];
  }

  CUTE_DEVICE void load_group(int group) {
    const int index = thread / 4 * kGroups + group;
    float2 scale{1.0f, 1.0f};
    if constexpr (kByteScales) {
      if (group == 0) scale_bytes = read<decltype(scale_bytes)>(Format::kScaleOffset, thread / 4);
      scales = from_scale_bytes(__byte_perm(scale_bytes.value[group / 2], 0, group % 2 ? 0x4342 : 0x4140));
    } else if constexpr (Format::kGroup > 0) {
      scales = read<uint32_t>(Format::kScaleOffset, index);
      scale = __half22float2(reinterpret_cast<const __half2&>(scales));
      if constexpr (!P::kHalf) scales = pack_pair<T>(scale.x, scale.y);
    }
    if constexpr (kInPlace) scales = Format::kGroup ? P::mul(scales, kInPlaceScales) : kInPlaceScales;
    zero[0] = zero[1] = kCenter;
    if constexpr (Format::kZeros == Zeros::kInt) {
      const uint32_t both = read<cute::uint_bit_t<2 * kBits>>(Format::kZeroOffset, index);
      zero[0] = both % (1 << kBits), zero[1] = both >> kBits;
    } else if constexpr (Format::kZeros == Zeros::kFloat) {
      // The packer stores center - zero point, which is small and so loses little in 16 bits.
      const float2 shift = __half22float2(read<__half2>(Format::kZeroOffset, index));
      shifts = pack_pair<T>(shift.x * scale.x / kUnit, shift.y * scale.y / kUnit);
    } else if constexpr (kInPlace) {
      shifts = P::mul(scales, P::both(0x8000) | kCenter | kCenter << 20);  // exact: the center is a power of two
    }
  }

  // Returns register i, rounded once.
  CUTE_DEVICE uint32_t in_place(uint32_t word, int i) const {
    const int channel = i % 2;
    const uint32_t nibbles = word >> i / 2 * 8 & P::both(0xf << 4 * channel), scale = P::spread(scales, channel);
    const uint32_t values =
        Format::kZeros == Zeros::kNone ? nibbles : P::sub(nibbles, P::both(zero[channel] << 4 * channel));
    return Format::kZeros == Zeros::kInt ? P::mul(values, scale) : P::fma(values, scale, P::spread(shifts, channel));
  }

  // Returns register i under act-order, where each of its two columns has its own table row. Both channels share the
  // reads.
  CUTE_DEVICE uint32_t looked_up(uint32_t word, int i, uint32_t rows) const {
    const int channel = i % 2;
    const auto start_of = [&](uint32_t row_bytes) {
      return i / 2 ? __dp2a_hi(row_bytes, rows, 0u) : __dp2a_lo(row_bytes, rows, 0u);
    };
    const int starts[] = {int(start_of(Format::kRowBytes)), int(start_of(Format::kRowBytes << 16))};
    const auto own_half = [&](int offset, int column) {
      const __half2 both = read<__half2>(offset + starts[column], thread / 4);
      return channel ? both.y : both.x;
    };
    uint32_t zeros[] = {kCenter, kCenter};
    if constexpr (Format::kZeros == Zeros::kInt) {
      CUTE_UNROLL
      for (int column = 0; column < 2; ++column) {
        const uint32_t both = read<cute::uint_bit_t<2 * kBits>>(Format::kZeroOffset + starts[column], thread / 4);
        zeros[column] = channel ? both >> kBits : both % (1 << kBits);
      }
    }
    const uint32_t values = unscaled(word, i, zeros[0], zeros[1]);
    if constexpr (kByteScales) {
      const auto bytes = [&](int column) { return read<uint16_t>(Format::kScaleOffset + starts[column], thread / 4); };
      return P::mul(values, from_scale_bytes(__byte_perm(bytes(0), bytes(1), 0x2420 + 0x101 * channel)));
    } else {
      const __half2 stored{own_half(Format::kScaleOffset, 0), own_half(Format::kScaleOffset, 1)};
      const float2 scale = __half22float2(stored);
      const uint32_t rounded = P::kHalf ? reinterpret_cast<const uint32_t&>(stored) : pack_pair<T>(scale.x, scale.y);
      if constexpr (Format::kZeros != Zeros::kFloat) return P::mul(values, rounded);
      const auto shift = [&](int column) { return __half2float(own_half(Format::kZeroOffset, column)); };
      return P::fma(values, rounded, pack_pair<T>(shift(0) * scale.x, shift(1) * scale.y));
    }
  }

  // The packer has folded into these scales what makes up for the exponents in `unscaled`.
  CUTE_DEVICE static uint32_t from_scale_bytes(uint32_t bytes) {
    constexpr uint32_t kGap = 224;          // between the largest exponents of bf16 and fp16, as stored
    if constexpr (kCode != Code::kNvfp4) {  // bf16's exponent
      return P::kHalf ? __vmaxu2(bytes, P::both(kGap)) - P::both(kGap) << 10 : bytes << 7;
    } else {  // fp16's exponent and three bits of mantissa
      return P::kHalf ? bytes << 7 : bytes * 16 + P::both(kGap << 7);
    }
  }

  // Returns register i's two codes minus their zero points, exactly. With byte scales, a code keeps the wrong exponent
  // bias, which leaves FP4 2^(bias - 1) times too small, and MXFP8 2^(bias - 7) times.
  CUTE_DEVICE static uint32_t unscaled(uint32_t word, int i, uint32_t low_zero, uint32_t high_zero) {
    const uint32_t magic_zeros = kMagic + (Format::kGroup == 1 ? low_zero | high_zero << 16 : P::both(low_zero));
    const int channel = i % 2;
    if constexpr (kCode == Code::kInt4) {
      return P::sub(mask_and_set(word >> 4 * i, P::both(0xf), kMagic), magic_zeros);
    } else if constexpr (kCode == Code::kInt8 && P::kHalf) {
      return P::sub(__byte_perm(word, kMagic, 0x5250 + 0x101 * channel), magic_zeros);
    } else if constexpr (kCode == Code::kInt8) {  // bf16 has no room for eight bits, so go through fp32
      const auto value = [&](int byte, uint32_t point) {
        const float biased = __uint_as_float(__byte_perm(word, kMagicFloat, 0x7650 + byte));
        return __float_as_uint(biased - __uint_as_float(kMagicFloat + point));
      };
      return __byte_perm(value(channel, low_zero), value(channel + 2, high_zero), 0x7632);
    } else if constexpr (kFp8) {  // move the bits into place, then correct the exponent's bias
      const uint32_t top = channel ? word : word << 8;
      constexpr int kShift = 11 - P::kMantissa;
      const uint32_t moved = mask_and_set(top >> kShift, P::both(0x7f00 >> kShift), top & P::both(0x8000));
      return kByteScales ? moved : P::mul(moved, P::power_of_two(P::kBias - 7));
    } else if constexpr (P::kHalf) {
      const uint32_t top = word << 12 - 4 * i;
      return mask_and_set(top >> 3, P::both(7 << 9), top & P::both(0x8000));
    } else {
      // In bf16, a code's other bits lie six places further from its sign. Two adjacent codes move apart together.
      const uint32_t apart = select_bits(P::both(0x8800), i < 2 ? word << 8 : word, i < 2 ? word << 2 : word >> 6);
      return (channel ? apart : apart << 4) & P::both(0x8000 | 7 << 6);
    }
  }

  CUTE_DEVICE uint32_t scaled(uint32_t values, int channel) const {
    const uint32_t scale = Format::kGroup ? P::spread(scales, channel) : P::power_of_two(0);
    if constexpr (Format::kZeros == Zeros::kFloat) {
      return P::fma(values, scale, P::spread(shifts, channel));
    } else {
      return Format::kGroup ? P::mul(values, scale) : values;
    }
  }
};

}  // namespace cutegen
