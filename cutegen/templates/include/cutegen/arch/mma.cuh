// One warp's products by mma.sync, and their operands by ldmatrix.
//
// A step of a product is 32 bytes deep in every type. It adds to a piece of 16 rows by 8 columns, of which a lane
// holds two adjacent columns in the rows lane / 4 and lane / 4 + 8.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/atom/mma_atom.hpp>

#include "cutegen/arch/warp.cuh"
#include "cutegen/arch/upcast.cuh"

namespace cutegen {

template <class T> struct MmaOf;
template <> struct MmaOf<cutlass::half_t> { using Type = cute::SM80_16x8x16_F32F16F16F32_TN; };
template <> struct MmaOf<cutlass::bfloat16_t> { using Type = cute::SM80_16x8x16_F32BF16BF16F32_TN; };
template <> struct MmaOf<int8_t> { using Type = cute::SM80_16x8x32_S32S8S8S32_TN; };
template <> struct MmaOf<cutlass::float_e4m3_t> { using Type = cute::SM89_16x8x32_F32E4M3E4M3F32_TN; };

// Adds one step to the four sums at `piece`.
template <class T, class Sum>
CUTE_DEVICE void multiply_add(Sum* piece, const uint32_t (&left)[4], uint32_t near, uint32_t far) {
  using namespace cute;
  using Mma = TiledMMA<MMA_Atom<typename MmaOf<T>::Type>, Layout<Shape<_1, _1, _1>>>;
  const uint32_t right[] = {near, far};
  Tensor sums = make_tensor(make_rmem_ptr(piece), _4{});
  Mma{}.call(make_tensor(make_rmem_ptr<T>(left), Int<16 / sizeof(T)>{}), make_tensor(make_rmem_ptr<T>(right), Int<8 / sizeof(T)>{}), sums);
}

// Four matrices of 8 rows by 16 bytes, one in each word. Lanes 8 i to 8 i + 7 name the rows of matrix i.
template <bool kTransposed = false>
CUTE_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  using Copy = cute::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Copy::copy(*static_cast<const cute::uint128_t*>(row), words[0], words[1], words[2], words[3]);
}

// A stage whose rows are cut into panels of one swizzle span, each kPanelRows tall. Of a place in it, only
// `first_row` need not be a constant.
template <int kPanelRows, class Buffer>
struct Panels {
  using T = typename Buffer::Element;
  static constexpr int kVector = 16 / sizeof(T), kStep = 2 * kVector;  // in columns

  Buffer& buffer;
  int stage, first_row = 0;
  unsigned lane = lane_index();

  // `row` is a multiple of 8, and the lane's own column shares no bit with `column`.
  CUTE_DEVICE T* at(int row, int column, int own_row, int own_column) const {
    uint32_t address = cute::cast_smem_ptr_to_uint(buffer.at(first_row + own_row, own_column, stage));
    address ^= column % Buffer::kColumns * sizeof(T);  // see Buffer::at
    asm("" : "+r"(address));  // the compiler would otherwise add the constants first, and keep a register for each
    return static_cast<T*>(__cvta_shared_to_generic(address + (column / Buffer::kColumns * kPanelRows + row) * Buffer::kColumns * sizeof(T)));
  }

  // One step of 16 rows: the left operand, or transposed, two right ones.
  template <bool kTransposed = false>
  CUTE_DEVICE void load(uint32_t (&words)[4], int row, int column) const {
    load_matrices<kTransposed>(words, at(row, column, lane % 16, lane / 16 * kVector));
  }

  // One step of two groups of 8 rows: two right operands, or transposed, the left one.
  template <bool kTransposed = false>
  CUTE_DEVICE void load_two_groups(uint32_t (&words)[4], int row, int column) const {
    load_matrices<kTransposed>(words, at(row, column, lane % 8 + lane / 16 * 8, lane / 8 % 2 * kVector));
  }

  // Two steps of 8 rows, as the right operand.
  CUTE_DEVICE void load_two_steps(uint32_t (&words)[4], int row, int column) const {
    load_matrices(words, at(row, column, lane % 8, lane / 8 * kVector));
  }
};

// The compiler would otherwise put such additions off until the stage is released, and hold every partial sum till then.
CUTE_DEVICE void add_scaled(float& sum, float partial, float scale) {
  sum = fmaf(partial, scale, sum);
  asm volatile("" : "+f"(sum));
}

// Steps on 8-bit operands. Where the tensor cores lack e4m3, a step is two in fp16, which take the columns in
// another order on both sides.
template <class Byte>
struct ByteMma {
  static constexpr bool kIntegers = cute::is_same_v<Byte, int8_t>, kWidens = !kIntegers && !Target::kFp8Mma;
  static constexpr float kUnit = kWidens && !Target::kFp8Conversions ? 0x1p16f : 1;  // what the sums still lack
  using Sum = cute::conditional_t<kIntegers, int, float>;

  struct Left { uint32_t words[1 + kWidens][4]; };
  struct Right { uint32_t words[1 + kWidens][2]; };

  CUTE_DEVICE static Left weights(const uint32_t (&a)[4]) {
    if constexpr (kWidens) {
      return {{{pair<0>(a[0]), pair<0>(a[1]), pair<2>(a[0]), pair<2>(a[1])}, {pair<0>(a[2]), pair<0>(a[3]), pair<2>(a[2]), pair<2>(a[3])}}};
    } else {
      return {{{a[0], a[1], a[2], a[3]}}};
    }
  }

  CUTE_DEVICE static Right tokens(uint32_t near, uint32_t far) {
    if constexpr (kWidens) {
      return {{{pair<0>(near), pair<2>(near)}, {pair<0>(far), pair<2>(far)}}};
    } else {
      return {{{near, far}}};
    }
  }

  CUTE_DEVICE static void add(Sum (&piece)[4], const Left& left, const Right& right) {
    CUTE_UNROLL
    for (int i = 0; i < 1 + kWidens; ++i) {
      multiply_add<cute::conditional_t<kWidens, cutlass::half_t, Byte>>(piece, left.words[i], right.words[i][0], right.words[i][1]);
    }
  }

 private:
  template <int kLow>
  CUTE_DEVICE static uint32_t pair(uint32_t word) {
    if constexpr (Target::kFp8Conversions) return widen<cutlass::half_t, Byte, kLow, kLow + 1>(word);
    return restore_nans(move_fields<cutlass::half_t, kLow, kLow + 1>(word));
  }
};

}  // namespace cutegen
