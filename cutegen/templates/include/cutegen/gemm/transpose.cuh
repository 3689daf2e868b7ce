// Transposes swap-AB accumulators, whose contiguous output dimension lies on the MMA's M side.
#pragma once

#include "cutegen/arch/warp.cuh"

namespace cutegen {

// A piece is an m16n8 tile, of which a lane holds rows r and r + 8 of two columns (r = lane / 4). After two exchanges,
// it holds four adjacent rows of one column instead.
struct TransposedPiece {
  int row, column;
  float values[4];

  CUTE_DEVICE explicit TransposedPiece(int lane)
      : row(lane / 16 * 4 + (lane & 8)), column(lane % 4 * 2 + lane / 4 % 2) {}

  CUTE_DEVICE explicit TransposedPiece(float4 piece, int lane = lane_index()) : TransposedPiece(lane) {
    const bool odd_row = lane & 4, odd_pair = lane & 8;
    // Exchanges with the lane `distance` away: the lower lane gets both `low`s, and the upper lane both `high`s.
    const auto trade = [](float& low, float& high, bool upper, int distance) {
      const float received = __shfl_xor_sync(~0u, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    };
    trade(piece.x, piece.y, odd_row, 4);
    trade(piece.z, piece.w, odd_row, 4);
    trade(piece.x, piece.z, odd_pair, 8);
    trade(piece.y, piece.w, odd_pair, 8);
    values[0] = piece.x, values[1] = piece.y, values[2] = piece.z, values[3] = piece.w;
  }
};

}  // namespace cutegen
