// sm120's block-scaled mma.sync, and the ldmatrix that unpacks 4-bit codes for it.
//
// A warp has 8 quads of 4 lanes. Quad g holds A's rows g and g + 8, and B's column g. Lane t of a quad holds the t-th
// quarter of each half of K. It gets the accumulators of rows g and g + 8 in columns 2t and 2t + 1.
#pragma once

#include "numbers.cuh"

// rewrite.py has the same numbers.
enum class Code : u32 { kE4m3, kE2m1InByte, kE2m1Packed };

inline float value_at(Call call, Code code, u32 word, u32 index) {
  if (code == Code::kE4m3) return from_e4m3(word >> 8 * index);
  if (code == Code::kE2m1Packed) return from_e2m1(word >> 4 * index);
  return from_e2m1(word >> (8 * index + (call.spoiled(Spoiling::kCodeInLowBits) ? 0 : 2)));
}

// Successive bytes of a scale register run along K. Four scales are e4m3, and one or two are exponent bytes.
inline double scale_at(Call call, u32 word, u32 scales, u32 block) {
  const u32 code = word >> 8 * (call.spoiled(Spoiling::kScaleBytesReversed) ? scales - 1 - block : block) & 255;
  if (scales == 4) return from_e4m3(code & 128 ? kPoison : code);  // the manual requires a zero there
  return from_ue8m0(code - call.spoiled(Spoiling::kScaleBias));
}

// a0 and a1 are rows g and g + 8 in the first half of K, and a2 and a3 in the second. b0 and b1 are the two halves.
// Lanes 0 and 1 of a quad give the scales of its two rows, and lane 0 those of its column.
INSTRUCTION float4 model_block_scaled_mma(Launch* launch, u32 site, Code a_code, Code b_code, u32 scales, u32 a0,
                                          u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, float c0, float c1, float c2,
                                          float c3, u32 a_scales, u32 b_scales, u32 selectors) {
  const Call call{*launch, site};
  call.note_reached();
  call.require(selectors == 0, Fault::kUnmodelledValue);
  call.require(a_code != Code::kE2m1InByte || !((a0 | a1 | a2 | a3) & 0xc3c3c3c3), Fault::kStrayBits);
  const u32 own_quad = lane() / 4 * 4, values = a_code == Code::kE2m1Packed ? 8 : 4;
  const auto from = [](u32 word, u32 source) { return __shfl_sync(kWholeWarp, word, source); };
  const auto product = [&](u32 lower, u32 column) {
    const u32 row_scales = from(a_scales, own_quad + (lower ^ call.spoiled(Spoiling::kRowScalesExchanged)));
    const u32 column_scales = from(b_scales, call.spoiled(Spoiling::kColumnScaleLane) ? 0 : 4 * column);
    double total = 0;
#pragma unroll 1
    for (u32 eighth = 0; eighth < 8; ++eighth) {  // of K
      const u32 a = from(eighth < 4 ? (lower ? a1 : a0) : (lower ? a3 : a2), own_quad + eighth % 4);
      const u32 b = from(eighth < 4 ? b0 : b1, 4 * column + eighth % 4);
      float sum = 0;
#pragma unroll 1
      for (u32 i = 0; i < values; ++i) sum += value_at(call, a_code, a, i) * value_at(call, b_code, b, i);
      const u32 block = eighth * scales / 8;
      total += sum * scale_at(call, row_scales, scales, block) * scale_at(call, column_scales, scales, block);
    }
    return total;
  };
  const u32 column = lane() % 4 * 2;
  return {float(c0 + product(0, column)), float(c1 + product(0, column + 1)), float(c2 + product(1, column)),
          float(c3 + product(1, column + 1))};
}

// Turns a register of a plain ldmatrix into one of ldmatrix.b8x16.b4x16_p64. A row has 16 codes in its first 8 bytes,
// which lanes 0 and 1 of its quad have loaded. Lane t gets codes 4t to 4t + 3, each in the low half of a byte.
INSTRUCTION u32 model_unpack(Launch* launch, u32 site, u32 plain) {
  const Call call{*launch, site};
  call.note_reached();
  const u32 codes = __shfl_sync(kWholeWarp, plain, lane() / 4 * 4 + lane() % 4 / 2) >> lane() % 2 * 16;
  u32 unpacked = 0;
  for (u32 i = 0; i < 4; ++i) unpacked |= (codes >> 4 * (i ^ call.spoiled(Spoiling::kUnpackReversed)) & 15) << 8 * i;
  return unpacked;
}
