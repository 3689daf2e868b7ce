// MXFP4 and NVFP4 weights as operands of mma.sync, with no dequantization: W4A8 with FP8 activations, and W4A4.
//
// A K block is multiplied in kParts parts, in each of which a token has 64 bytes of codes. A weight class is one
// thread's view of one part, and its `Tokens` holds 8 tokens of that part as B operands. `add` accumulates one of the
// part's kSteps steps into a piece. kUnit is a factor that is left for the epilogue.
//
// A packed word holds 4 of 16 columns for two channels: the low nibbles belong to the MMA's upper row, and the high
// nibbles to its lower row.
#pragma once

#include "cutegen/arch/block_scaled_mma.cuh"
#include "cutegen/marlin/dequantize.cuh"
#include "cutegen/marlin/fp4_record.cuh"

namespace cutegen {

using PackedWords = Vector<uint32_t, 4>;  // a thread's codes in one half of a block

CUTE_DEVICE PackedWords packed_words(const uint8_t* block, int half, int thread) {
  return reinterpret_cast<const PackedWords*>(block)[128 * half + thread];
}

// Returns one channel's four codes of a word, each in bits 2 to 5 of a byte.
CUTE_DEVICE uint32_t codes_in_bytes(uint32_t word, int channel) {
  return (channel ? word >> 2 : word << 2) & 0x3c3c3c3c;
}

// Returns the four ue8m0 scales that this lane gives to the MMAs. The packer stores the matrix's largest as 253, which
// here becomes 1, so that no sum overflows.
template <class Format>
CUTE_DEVICE uint32_t mxfp4_scales(const uint8_t* block, int thread) {
  const uint2 stored = reinterpret_cast<const uint2*>(block + Format::kScaleOffset)[thread / 4];
  return __vsubus4(__byte_perm(stored.x, stored.y, 0x6420 + thread % 2 * 0x1111), (253 - kScaleOfOne) * 0x01010101);
}

// Returns two of NVFP4's stored scales, from bytes 0 and 2. Each is the top of the fp16 that is 2^7 times the scale.
CUTE_DEVICE __half2 nvfp4_scale_pair(uint32_t bytes) {
  const uint32_t halves = (bytes & 0x00ff00ff) << 7;
  return reinterpret_cast<const __half2&>(halves);
}

// FP8 activations, in the column order that marlin/w4a8.cuh describes. Each word belongs to 16 columns.
struct Fp8Tokens {
  uint32_t words[4];

  template <class Buffer>
  CUTE_DEVICE Fp8Tokens(Buffer& buffer, int stage, int first_token, int half) {
    AtomColumns<Buffer::kRows, Buffer>{buffer, stage}.load_two_steps(words, first_token, 64 * half);
  }
};

// MXFP4 times FP8. A step is one group, whose scale the hardware applies.
template <class Format>
struct Mxfp4TimesFp8 {
  using Tokens = Fp8Tokens;
  static constexpr int kParts = 2, kSteps = 2;
  static constexpr float kUnit = 1;

  uint32_t operands[kSteps][4], scales;

  CUTE_DEVICE void load(const uint8_t* block, int thread, int half) {
    const PackedWords words = packed_words(block, half, thread);
    scales = mxfp4_scales<Format>(block, thread) >> 16 * half;
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) operands[i / 4][i % 4] = codes_in_bytes(words.value[i / 2], i % 2);
  }

  CUTE_DEVICE void add(int step, const Tokens& tokens, float* piece) const {
    multiply_add_scaled<MmaMxf8<cutlass::float_e2m1_t>>(piece, operands[step], tokens.words[2 * step],
                                                        tokens.words[2 * step + 1], scales >> 8 * step);
  }
};

// NVFP4 times FP8. The hardware scales FP8 only by powers of two for every 32 columns. So a step is one group of 16,
// with zeros in the other half of B, and its result is scaled in fp32. Without kBlockScaled, the codes become e4m3 for
// the plain FP8 instruction.
template <class Format, bool kBlockScaled>
struct Nvfp4TimesFp8 {
  using Tokens = Fp8Tokens;
  static constexpr int kParts = 2, kSteps = 4;
  // The stored scales and the epilogue's factor are each 2^7 too large. As e4m3, a code is 2^6 too small.
  static constexpr float kUnit = kBlockScaled ? 0x1p-14f : 0x1p-8f;

  uint32_t operands[kSteps / 2][4];
  float2 scales[kSteps];

  CUTE_DEVICE void load(const uint8_t* block, int thread, int half) {
    const auto stored =
        reinterpret_cast<const Vector<uint32_t, 2>*>(block + Format::kScaleOffset)[thread / 4 * 2 + half];
    const PackedWords words = packed_words(block, half, thread);
    CUTE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      scales[step] = __half22float2(nvfp4_scale_pair(__byte_perm(stored.value[step / 2], 0, step % 2 ? 0x302 : 0x100)));
      CUTE_UNROLL
      for (int channel = 0; channel < 2; ++channel) {
        const uint32_t bytes = codes_in_bytes(words.value[step], channel);
        operands[step / 2][step % 2 * 2 + channel] =
            kBlockScaled ? bytes : bytes & 0x1c1c1c1c | bytes << 2 & 0x80808080;
      }
    }
  }

  CUTE_DEVICE void add(int step, const Tokens& tokens, float* piece) const {
    const uint32_t near = step % 2 ? 0 : tokens.words[step], far = step % 2 ? tokens.words[step] : 0;
    float partial[4] = {};
    if constexpr (kBlockScaled) {
      multiply_add_scaled<MmaMxf8<cutlass::float_e2m1_t>>(partial, operands[step / 2], near, far);
    } else {
      multiply_add<cutlass::float_e4m3_t>(partial, operands[step / 2], near, far);
    }
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) add_scaled(piece[i], partial[i], i / 2 ? scales[step].y : scales[step].x);
  }
};

// FP4 activations, from a stage whose rows are records.
template <int kGroup>
struct Fp4Tokens {
  using Record = Fp4Record<kGroup>;

  uint32_t words[4];
  Vector<uint32_t, Record::kGroups / 4> scale_bytes;

  template <class Buffer>
  CUTE_DEVICE Fp4Tokens(Buffer& buffer, int stage, int first_token, int) {
    static_assert(Buffer::kColumns == Record::kBytes);
    const int lane = lane_index();
    load_matrices(words, buffer.at(first_token + lane % 8, lane / 8 * 16, stage));
    const uint8_t* scales = buffer.at(first_token + lane / 4, Record::kScaleOffset, stage);
    scale_bytes = *reinterpret_cast<const decltype(scale_bytes)*>(scales);
  }

  CUTE_DEVICE uint32_t scales(int step) const {
    return kGroup == 32 ? scale_bytes.value[0] >> 16 * step : scale_bytes.value[step];
  }
};

// MXFP4 or NVFP4 on both sides. A step is 64 columns, and the hardware applies all group scales.
template <class Format>
struct Fp4TimesFp4 {
  static constexpr bool kNvfp4 = Format::kCode == Code::kNvfp4;
  using Tokens = Fp4Tokens<Format::kGroup>;
  static constexpr int kParts = 1, kSteps = 2;
  static constexpr float kUnit = kNvfp4 ? 0x1p-7f : 1;  // the packer has put 2^7 into NVFP4's factor

  uint32_t operands[kSteps][4], scales[kSteps];

  CUTE_DEVICE void load(const uint8_t* block, int thread, int) {
    if constexpr (kNvfp4) {
      // A register's 8 columns must share a group, of which a thread's word has only 4. So a lane takes two threads'
      // words of one half of the block.
      const int half = thread / 2 % 2, first = thread / 4 * 4 + thread % 2 * 2;
      const PackedWords low = packed_words(block, half, first + half),
                        high = packed_words(block, half, first + 1 - half);
      CUTE_UNROLL
      for (int run = 0; run < 4; ++run) interleave(run, low.value[run], high.value[run]);
      load_nvfp4_scales(block, thread);
    } else {
      const PackedWords words[] = {packed_words(block, 0, thread), packed_words(block, 1, thread)};
      CUTE_UNROLL
      for (int run = 0; run < 4; ++run) {
        interleave(run, words[run / 2].value[run % 2 * 2], words[run / 2].value[run % 2 * 2 + 1]);
      }
      scales[0] = mxfp4_scales<Format>(block, thread), scales[1] = scales[0] >> 16;
    }
  }

  CUTE_DEVICE void add(int step, const Tokens& tokens, float* piece) const {
    multiply_add_scaled<MmaFp4<Format::kGroup>>(piece, operands[step], tokens.words[2 * step],
                                                tokens.words[2 * step + 1], scales[step], tokens.scales(step));
  }

 private:
  // Turns two words, each with 4 columns of both channels, into a register of 8 columns for each channel.
  CUTE_DEVICE void interleave(int run, uint32_t low, uint32_t high) {
    operands[run / 2][run % 2 * 2] = select_bits(0x0f0f0f0f, low, high << 4);
    operands[run / 2][run % 2 * 2 + 1] = select_bits(0x0f0f0f0f, low >> 4, high);
  }

  // Converts the stored scales back to ue4m3, exactly, in the order of Fp4Record.
  CUTE_DEVICE void load_nvfp4_scales(const uint8_t* block, int thread) {
    const PackedWords stored = reinterpret_cast<const PackedWords*>(block + Format::kScaleOffset)[thread / 4];
    const auto of_run = [&](int run) -> uint32_t {
      const int byte = run % 2 * 2 + thread % 2;
      const uint32_t both = __byte_perm(stored.value[run / 2], stored.value[run / 2 + 2], 0x400 + byte * 0x101);
      const __half2 values = __hmul2(nvfp4_scale_pair(both), __float2half2_rn(0x1p-7f));
      return __nv_cvt_halfraw2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
    };
    CUTE_UNROLL
    for (int step = 0; step < kSteps; ++step) scales[step] = of_run(2 * step) | of_run(2 * step + 1) << 16;
  }
};

}  // namespace cutegen
