// One warp's mma.sync instructions, and their operands' loads by ldmatrix.
//
// A step is one MMA, whose K extent is 32 bytes in every dtype. It accumulates into a piece: an m16n8 tile, of which a
// lane holds two adjacent columns in rows lane / 4 and lane / 4 + 8. `left` is the A operand and `right` is B.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/atom/mma_atom.hpp>

#include "cutegen/arch/upcast.cuh"
#include "cutegen/arch/warp.cuh"

namespace cutegen {

template <class T>
struct MmaOf;
template <>
struct MmaOf<cutlass::half_t> {
  using Type = cute::SM80_16x8x16_F32F16F16F32_TN;
};
template <>
struct MmaOf<cutlass::bfloat16_t> {
  using Type = cute::SM80_16x8x16_F32BF16BF16F32_TN;
};
template <>
struct MmaOf<int8_t> {
  using Type = cute::SM80_16x8x32_S32S8S8S32_TN;
};
template <>
struct MmaOf<cutlass::float_e4m3_t> {
  using Type = cute::SM89_16x8x32_F32E4M3E4M3F32_TN;
};

// Issues one MMA that accumulates into the four values at `piece`.
template <class T, class Sum>
CUTE_DEVICE void multiply_add(Sum* piece, const uint32_t (&left)[4], uint32_t near, uint32_t far) {
  using namespace cute;
  using Mma = TiledMMA<MMA_Atom<typename MmaOf<T>::Type>, Layout<Shape<_1, _1, _1>>>;
  const uint32_t right[] = {near, far};
  Tensor acc = make_tensor(make_rmem_ptr(piece), _4{});
  Mma{}.call(make_tensor(make_rmem_ptr<T>(left), Int<16 / sizeof(T)>{}),
             make_tensor(make_rmem_ptr<T>(right), Int<8 / sizeof(T)>{}), acc);
}

// Loads four matrices of 8 rows by 16 bytes, one into each word. Lanes 8 i to 8 i + 7 give the rows of matrix i.
template <bool kTransposed = false>
CUTE_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  using Copy = cute::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Copy::copy(*static_cast<const cute::uint128_t*>(row), words[0], words[1], words[2], words[3]);
}

// A stage that is stored as consecutive swizzle atom columns, each kStageRows tall. In the methods below, `row` and
// `column` must be compile-time constants; `first_row` need not be.
template <int kStageRows, class Buffer>
struct AtomColumns {
  using T = typename Buffer::Element;
  static constexpr int kVector = 16 / sizeof(T), kStep = 2 * kVector;  // in columns

  Buffer& buffer;
  int stage, first_row = 0;
  unsigned lane = lane_index();

  // `row` is a multiple of 8, and the lane's own column shares no bit with `column`.
  CUTE_DEVICE T* at(int row, int column, int own_row, int own_column) const {
    uint32_t address = cute::cast_smem_ptr_to_uint(buffer.at(first_row + own_row, own_column, stage));
    address ^= column % Buffer::kColumns * sizeof(T);  // the column joins by XOR, as in Buffer::at
    asm("" : "+r"(address));  // the compiler would otherwise add the constants first, and keep a register for each
    return static_cast<T*>(__cvta_shared_to_generic(address + (column / Buffer::kColumns * kStageRows + row) *
                                                                  Buffer::kColumns * sizeof(T)));
  }

  // Loads one step of 16 rows: one A operand or, transposed, two B operands.
  template <bool kTransposed = false>
  CUTE_DEVICE void load(uint32_t (&words)[4], int row, int column) const {
    load_matrices<kTransposed>(words, at(row, column, lane % 16, lane / 16 * kVector));
  }

  // Loads one step of two groups of 8 rows: two B operands or, transposed, one A operand.
  template <bool kTransposed = false>
  CUTE_DEVICE void load_two_groups(uint32_t (&words)[4], int row, int column) const {
    load_matrices<kTransposed>(words, at(row, column, lane % 8 + lane / 16 * 8, lane / 8 % 2 * kVector));
  }

  // Loads two steps of 8 rows, as B operands.
  CUTE_DEVICE void load_two_steps(uint32_t (&words)[4], int row, int column) const {
    load_matrices(words, at(row, column, lane % 8, lane / 8 * kVector));
  }
};

// Computes sum += partial * scale at once. The compiler would otherwise delay such additions until the stage is
// released, and keep every partial result in registers until then.
CUTE_DEVICE void add_scaled(float& sum, float partial, float scale) {
  sum = fmaf(partial, scale, sum);
  asm volatile("" : "+f"(sum));
}

// MMA steps on 16-bit operands, with the interface of Mma8Bit.
template <class T>
struct Mma16Bit {
  struct Left {
    uint32_t words[4];
  };
  using Right = uint2;

  CUTE_DEVICE static Left weights(const uint32_t (&a)[4]) { return {{a[0], a[1], a[2], a[3]}}; }
  CUTE_DEVICE static Right tokens(uint32_t near, uint32_t far) { return {near, far}; }
  CUTE_DEVICE static void add(float (&piece)[4], const Left& left, Right right) {
    multiply_add<T>(piece, left.words, right.x, right.y);
  }
};

// MMA steps on 8-bit operands. Where the tensor cores lack e4m3, a step is two fp16 MMAs on upcast operands, which
// permute the columns in the same way on both sides.
template <class Byte>
struct Mma8Bit {
  static constexpr bool kIntegers = cute::is_same_v<Byte, int8_t>, kUpcasts = !kIntegers && !Target::kFp8Mma;
  static constexpr float kUnit =
      kUpcasts && !Target::kFp8Conversions ? 0x1p16f : 1;  // a factor left for the caller to apply
  using Sum = cute::conditional_t<kIntegers, int, float>;

  struct Left {
    uint32_t words[1 + kUpcasts][4];
  };
  struct Right {
    uint32_t words[1 + kUpcasts][2];
  };

  CUTE_DEVICE static Left weights(const uint32_t (&a)[4]) {
    if constexpr (kUpcasts) {
      return {{{pair<0>(a[0]), pair<0>(a[1]), pair<2>(a[0]), pair<2>(a[1])},
               {pair<0>(a[2]), pair<0>(a[3]), pair<2>(a[2]), pair<2>(a[3])}}};
    } else {
      return {{{a[0], a[1], a[2], a[3]}}};
    }
  }

  CUTE_DEVICE static Right tokens(uint32_t near, uint32_t far) {
    if constexpr (kUpcasts) {
      return {{{pair<0>(near), pair<2>(near)}, {pair<0>(far), pair<2>(far)}}};
    } else {
      return {{{near, far}}};
    }
  }

  CUTE_DEVICE static void add(Sum (&piece)[4], const Left& left, const Right& right) {
    CUTE_UNROLL
    for (int i = 0; i < 1 + kUpcasts; ++i) {
      multiply_add<cute::conditional_t<kUpcasts, cutlass::half_t, Byte>>(piece, left.words[i], right.words[i][0],
                                                                         right.words[i][1]);
    }
  }

 private:
  template <int kLow>
  CUTE_DEVICE static uint32_t pair(uint32_t word) {
    if constexpr (Target::kFp8Conversions) return upcast<cutlass::half_t, Byte, kLow, kLow + 1>(word);
    return restore_nans(move_fields<cutlass::half_t, kLow, kLow + 1>(word));
  }
};

}  // namespace cutegen
