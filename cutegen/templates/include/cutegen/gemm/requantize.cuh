// Quantizes a grouped GEMM's results in registers, with one scale for each token's 128 columns.
#pragma once

#include "cutegen/gemm/transpose.cuh"
#include "cutegen/quantize/scales.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// Quantizes a warp's `tokens`, at most 16, in a regular tile. `scales` points to the first token's scale.
template <bool kPowerOfTwo, class SubTile>
CUTE_DEVICE void requantize_rows(SubTile& values, int tokens, float* scales, int64_t stride) {
  CUTE_UNROLL
  for (int row = 0; row < 2; ++row) {
    float largest = 0;
    CUTE_UNROLL
    for (int i = 0; i < cute::size(values) / 2; ++i) largest = fmaxf(largest, fabsf(values(i % 2, row, i / 2)));
    const Divisor divisor = block_scale<kPowerOfTwo>(max_across_lanes<4>(largest));
    const int token = lane_index() / 4 + 8 * row;
    if (lane_index() % 4 == 0 && token < tokens) scales[token * stride] = divisor.value;
    CUTE_UNROLL
    for (int i = 0; i < cute::size(values) / 2; ++i) {
      values(i % 2, row, i / 2) = divisor.divide(values(i % 2, row, i / 2));
    }
  }
}

// Quantizes a swap-AB tile, in which each of kWarps warps has 16 output columns of every token. `largest` has one row
// per token, for the warps' amax values. `store(piece)` is called for each piece that holds one of the `tokens`.
template <int kWarps, bool kPowerOfTwo, class SubTile, class Largest, class Store>
CUTE_DEVICE void requantize_columns(SubTile& values, int tokens, Largest& largest, int warp, float* scales,
                                    int64_t stride, Store store) {
  constexpr int kPieces = decltype(cute::size<2>(values))::value;
  const int lane = fresh_lane();
  const auto sync = [] { Team<32 * kWarps>::sync(); };
  const auto piece_at = [&](int j) {
    return TransposedPiece({values(0, 0, j), values(1, 0, j), values(0, 1, j), values(1, 1, j)}, lane);
  };
  sync();  // every warp has read the previous divisors
  CUTE_UNROLL
  for (int j = 0; j < kPieces; ++j) {
    if (8 * j >= tokens) break;
    const TransposedPiece piece = piece_at(j);
    float own = largest_magnitude(piece.values);
    own = fmaxf(own, __shfl_xor_sync(~0u, own, 8)), own = fmaxf(own, __shfl_xor_sync(~0u, own, 16));
    if (piece.row == 0) *largest.at(8 * j + piece.column, warp, 0) = own;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) values(4 * j + i) = piece.values[i];
  }
  sync();  // every warp has written its amax values
  if (const int token = threadIdx.x; token < tokens) {
    float reported[kWarps];
    load_vector(largest.at(token, 0, 0), reported);
    const Divisor divisor = block_scale<kPowerOfTwo>(largest_magnitude(reported));
    store_vector(largest.at(token, 0, 0), {divisor.value, divisor.reciprocal});
    scales[token * stride] = divisor.value;
  }
  sync();  // each token's row now starts with its divisor
  TransposedPiece piece(lane);
  CUTE_UNROLL
  for (int j = 0; j < kPieces; ++j, piece.column += 8) {
    if (piece.column >= tokens) break;
    const Divisor divisor = *reinterpret_cast<const Divisor*>(largest.at(piece.column, 0, 0));
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) piece.values[i] = divisor.divide(values(4 * j + i));
    store(piece);
  }
  __syncwarp();
}

}  // namespace cutegen
