// The two GEMMs of latent attention on mma.sync. Both read the same records, which lie kPitch bytes apart in a stage.
//
// Query rows are on the MMA's M side, in kTiles m16 row tiles. Records are upcast in registers, and group scales are
// applied outside the MMAs: to the partial scores in the QK GEMM, and to P in the PV GEMM. So a scale costs nothing for
// each column, and need not be a power of two.
#pragma once

#include "cutegen/arch/mma.cuh"
#include "cutegen/attention/half_range.cuh"
#include "cutegen/attention/softmax.cuh"
#include "cutegen/latent/record.cuh"

namespace cutegen {

// Returns the key of a thread's `i`-th accumulator value, in the layout that softmax.cuh describes.
CUTE_DEVICE int key_of_value(int i) { return i / 4 * 8 + first_column() + i % 2; }

// Where a stage keeps its records, so that ldmatrix has no bank conflicts. Either the pitch is an odd number of 16-byte
// vectors, or it is whole 128-byte lines, in which the key permutes the vectors as in TMA's swizzle.
template <int kPitch>
struct RecordRows {
  static constexpr bool kSwizzled = kPitch % 128 == 0;
  static_assert(kSwizzled || kPitch % 32 == 16);

  // Returns the place of byte `own + fixed` of a record. With a swizzle the two share no bit below 128, and `fixed`
  // should be a constant.
  CUTE_DEVICE static const char* at(const char* records, int key, int own, int fixed) {
    if constexpr (!kSwizzled) return records + key * kPitch + own + fixed;
    return records + (key * kPitch + (own ^ key % 8 * 16) ^ fixed % 128) + fixed / 128 * 128;
  }
};

// One warp's QK GEMM: 16 keys by one half of the coded columns and one half of the 16-bit columns. Q stays in
// registers.
template <class Record, class Query, int kTiles, int kPitch>
struct ScoreGemm {
  using Half = cutlass::half_t;
  using Code = cutlass::float_e4m3_t;
  static constexpr int kCoded = Record::kCoded / 2, kWide = Record::kWide / 2;
  static constexpr int kCodedSteps = kCoded / 16, kWideSteps = kWide / 16;
  static constexpr int kQueryPitch = Record::kDim * sizeof(Query) + 16;
  // The columns of a run share a scale in both halves.
  static constexpr int kRun = !Record::kScaled ? kCoded : kCoded % Record::kGroup ? 32 : Record::kGroup;
  static_assert(kCoded % 32 == 0 && kWide % 16 == 0);
  // The halves take turns every 32 bytes, unless that would cut the groups that share a scale.
  static constexpr bool kAlternate = !Record::kScaled;
  using Rows = RecordRows<kPitch>;
  static_assert(kAlternate || !Rows::kSwizzled);

  const int half;
  uint32_t queries[kTiles][kCodedSteps + kWideSteps][4];
  float unit[kTiles][2];  // undoes the scaling that brought a row's coded columns into fp16's range

  // Loads a row tile of Q from rows that lie kQueryPitch bytes apart. ldmatrix gives a lane four adjacent codes of a
  // key, so in the coded columns a lane takes the same four columns of Q.
  CUTE_DEVICE void load_queries(int tile, const char* rows) {
    const int lane = fresh_lane();
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Query* own =
          reinterpret_cast<const Query*>(rows + (lane / 4 + 8 * row) * kQueryPitch) + half_at(kCoded) + lane % 4 * 4;
      CUTE_UNROLL
      for (int step = 0; step < kCodedSteps; ++step) {
        uint32_t (&words)[4] = queries[tile][step];
        if constexpr (sizeof(Query) == 1) {
          const uint32_t codes = *reinterpret_cast<const uint32_t*>(own + byte_at(16 * step));
          words[row] = upcast<Half, Code, 0, 1>(codes), words[row + 2] = upcast<Half, Code, 2, 3>(codes);
        } else {
          const uint2 pairs = *reinterpret_cast<const uint2*>(own + byte_at(16 * step));
          words[row] = pairs.x, words[row + 2] = pairs.y;
        }
      }
      unit[tile][row] = 1;
      if constexpr (kCoded > 0 && cute::is_same_v<Query, cutlass::bfloat16_t>) convert_to_half(tile, row);
    }
    const char* wide = rows + lane % 16 * kQueryPitch + lane / 16 * 16 + 2 * Record::kCoded + half_at(2 * kWide);
    CUTE_UNROLL
    for (int step = 0; step < kWideSteps; ++step)
      load_matrices(queries[tile][kCodedSteps + step], wide + byte_at(32 * step));
  }

  // Computes the partial scores of the 16 keys that start at `records`.
  CUTE_DEVICE void multiply(const char* records, float (&scores)[kTiles][8]) const {
    const int lane = Target::kTma ? lane_index() : fresh_lane();  // the older targets have no registers to spare
    const int key = lane % 8 + lane / 16 * 8, own = lane / 8 % 2 * 16;
    CUTE_UNROLL
    for (int i = 0; i < 8 * kTiles; ++i) scores[i / 8][i % 8] = 0;
    if constexpr (kCoded > 0) {
      CUTE_UNROLL
      for (int run = 0; run < kCoded; run += kRun) {
        float partial[kTiles][8] = {};
        CUTE_UNROLL
        for (int column = run; column < run + kRun; column += 32) {
          uint32_t codes[4];
          load_matrices(codes, Rows::at(records, key, own + half_at(kCoded), byte_at(column)));
          CUTE_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int step = i / 2, keys = i % 2;
            const uint32_t word = codes[2 * keys + step];
            const uint32_t near = upcast<Half, Code, 0, 1>(word), far = upcast<Half, Code, 2, 3>(word);
            CUTE_UNROLL
            for (int tile = 0; tile < kTiles; ++tile) {
              multiply_add<Half>(partial[tile] + 4 * keys, queries[tile][column / 16 + step], near, far);
            }
          }
        }
        CUTE_UNROLL
        for (int i = 0; i < 8 * kTiles; ++i) {
          float& score = scores[i / 8][i % 8];
          if constexpr (Record::kScaled) {
            const char* scales = records + key_of_value(i % 8) * kPitch + Record::kScaleOffset;
            score = fmaf(partial[i / 8][i % 8], Record::scale_of(scales, half * kCoded + run), score);
          } else {
            score = partial[i / 8][i % 8];
          }
        }
      }
      CUTE_UNROLL
      for (int i = 0; i < 8 * kTiles; ++i) scores[i / 8][i % 8] *= unit[i / 8][i / 2 % 2];
    }
    CUTE_UNROLL
    for (int step = 0; step < kWideSteps; ++step) {
      uint32_t words[4];
      load_matrices(words, Rows::at(records, key, own + half_at(2 * kWide), Record::kWideOffset + byte_at(32 * step)));
      CUTE_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        multiply_add<typename Record::Wide>(scores[i / 2] + i % 2 * 4, queries[i / 2][kCodedSteps + step],
                                            words[i % 2 * 2], words[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  // In a stretch of a record, the warp's byte number `byte` of `count` lies at half_at(count) + byte_at(byte).
  CUTE_DEVICE int half_at(int count) const { return half * (kAlternate ? 32 : count); }
  CUTE_DEVICE static constexpr int byte_at(int byte) { return kAlternate ? byte / 32 * 64 + byte % 32 : byte; }

  CUTE_DEVICE void convert_to_half(int tile, int row) {
    uint32_t most = 0;
    CUTE_UNROLL
    for (int i = 0; i < 2 * kCodedSteps; ++i) most = larger_magnitudes(most, queries[tile][i / 2][i % 2 * 2 + row]);
    const HalfRange range(most);
    unit[tile][row] = range.unit();
    CUTE_UNROLL
    for (int i = 0; i < 2 * kCodedSteps; ++i) {
      uint32_t& word = queries[tile][i / 2][i % 2 * 2 + row];
      word = range.downcast(word);
    }
  }
};

// One warp's PV GEMM: 32 keys by its share of the value's columns, which kWarps warps divide.
//
// P times a group's scale needs bf16's range. The codes of such records therefore only have their fields moved into
// bf16's, which leaves them 2^120 times too small. P makes up half of that factor, and kUnit the rest. A NaN code
// becomes a number here, but it has already made its key's score NaN.
template <class Record, int kTiles, int kValueDim, int kWarps, int kPitch>
struct ValueGemm {
  static constexpr int kColumns = kValueDim / kWarps;
  using Operand = cute::conditional_t<Record::kScaled || Record::kCoded == 0, typename Record::Wide, cutlass::half_t>;
  static constexpr int kWarpColumns = kColumns;
  static constexpr int kRun =
      Record::kScaled ? cute::min(Record::kGroup, kColumns) : kColumns;  // the columns that share a scale
  static constexpr float kUnit = Record::kScaled ? 0x1p60f : 1;          // a factor left for the caller to apply
  static_assert(kColumns % kRun == 0 && Record::kCoded % (Record::kScaled ? kRun : 1) == 0);
  static_assert(!Record::kScaled || cute::is_same_v<Operand, cutlass::bfloat16_t>);

  const int first;  // the warp's first column
  float acc[kTiles][kColumns / 8][4] = {};

  // Whether the warp's columns from `column` on are 16-bit. In a mixed value, only the last warp's last run is.
  CUTE_DEVICE bool is_wide(int column) const {
    if constexpr (Record::kCoded == 0 || Record::kCoded >= kValueDim) return Record::kCoded == 0;
    return column >= Record::kCoded % kColumns && first + column >= Record::kCoded;
  }

  CUTE_DEVICE void rescale(int tile, const float (&factor)[2]) {
    CUTE_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) acc[tile][i / 4][i % 4] *= factor[i / 2 % 2];
  }

  // Returns the largest magnitude in the warp's columns of the thread's row number `which`. The whole warp calls this.
  CUTE_DEVICE float bound(int which, float) const {
    float largest[2] = {};
    CUTE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(acc[which / 2][i / 2][which % 2 * 2 + i % 2]));
    }
    float own = fmaxf(largest[0], largest[1]);
    own = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
    return fmaxf(own, __shfl_xor_sync(~0u, own, 2));
  }

  // Adds P V for the 32 keys that start at `records`.
  CUTE_DEVICE void multiply(const char* records, const float (&probs)[kTiles][16]) {
    CUTE_UNROLL
    for (int keys = 0; keys < 2; ++keys) {
      CUTE_UNROLL
      for (int run = 0; run < kColumns; run += kRun) {
        const char* tile_records = records + 16 * keys * kPitch;
        is_wide(run) ? multiply_run<true>(tile_records, probs, keys, run)
                     : multiply_run<false>(tile_records, probs, keys, run);
      }
    }
  }

  // Gives a thread four adjacent values of its row number `which`, out of the 16 columns from `column` on, and returns
  // the first one's column. The whole warp calls this.
  CUTE_DEVICE int four_columns(int which, int column, float (&values)[4]) const {
    const int tile = which / 2, row = which % 2;
    const float *low = acc[tile][column / 8] + 2 * row, *high = acc[tile][column / 8 + 1] + 2 * row;
    const int place = lane_index() % 4;
    if (!is_wide(column)) {
      values[0] = low[0], values[1] = high[0], values[2] = low[1], values[3] = high[1];
      return first + column + 4 * place;
    }
    const bool odd = place % 2;
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float other = __shfl_xor_sync(~0u, odd ? low[i] : high[i], 1);
      values[i] = odd ? other : low[i], values[i + 2] = odd ? high[i] : other;
    }
    return first + column + 8 * odd + place / 2 * 4;
  }

 private:
  // A transposed load of codes gives a lane two keys by two columns. The even columns then make one n8 tile, and the
  // odd columns the next.
  template <int kParity>
  CUTE_DEVICE static uint32_t column_of(uint32_t codes) {
    if constexpr (Record::kScaled) {
      return move_fields<Operand, kParity, kParity + 2>(codes);
    } else {
      return upcast<Operand, cutlass::float_e4m3_t, kParity, kParity + 2>(codes);
    }
  }

  template <bool kWide>
  CUTE_DEVICE void multiply_run(const char* records, const float (&probs)[kTiles][16], int keys, int run) {
    uint32_t left[kTiles][4];
    CUTE_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i) {
      float pair[2];
      CUTE_UNROLL
      for (int j = 0; j < 2; ++j) {
        pair[j] = probs[i / 4][8 * keys + i % 4 * 2 + j];
        if constexpr (Record::kScaled) {
          const char* scales = records + key_of_value(i % 4 * 2 + j) * kPitch + Record::kScaleOffset;
          pair[j] *= kWide ? 1 / kUnit : Record::scale_of(scales, first + run) * kUnit;
        }
      }
      left[i / 4][i % 4] = pack_pair<Operand>(pair[0], pair[1]);
    }
    const auto add = [&](int column, uint32_t near, uint32_t far) {
      CUTE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) multiply_add<Operand>(acc[tile][column / 8], left[tile], near, far);
    };
    const int key = lane_index() % 16, own = lane_index() / 16 * 16 + (kWide ? 2 : 1) * first;
    CUTE_UNROLL
    for (int column = run; column < run + kRun; column += kWide ? 16 : 32) {
      uint32_t words[4];
      const int fixed = kWide ? Record::kWideOffset + 2 * (column - Record::kCoded) : column;
      load_matrices<true>(words, RecordRows<kPitch>::at(records, key, own, fixed));
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if constexpr (kWide) {
          add(column + 8 * i, words[2 * i], words[2 * i + 1]);
        } else {
          add(column + 16 * i, column_of<0>(words[2 * i]), column_of<0>(words[2 * i + 1]));
          add(column + 16 * i + 8, column_of<1>(words[2 * i]), column_of<1>(words[2 * i + 1]));
        }
      }
    }
  }
};

}  // namespace cutegen
