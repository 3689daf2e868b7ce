// Adds up the accumulators of a cluster's CTAs through distributed shared memory, in rank order.
#pragma once

#include "cutegen/copy.cuh"
#include "cutegen/pipeline.cuh"

namespace cutegen {

// A warp's accumulator is kPieces pieces of four values a lane. Each piece has one owner among the
// CTAs, and the same warp of every CTA sends it there, into a slot of its own. Since a CTA only
// writes to its peers and waits for all that is written to it, it can exit as soon as it is done.
template <int kPieces, class Inbox, class Barrier>
struct ClusterSum {
  Inbox& inbox;
  Barrier& delivered;
  int warp, rank, ctas;  // ctas is a power of two

  // Warps start from different owners, so that a single piece each still spreads over the cluster.
  CUTE_DEVICE int owner(int piece) const { return (piece + warp) & (ctas - 1); }
  CUTE_DEVICE int first_owned() const { return (rank - warp) & (ctas - 1); }

  CUTE_DEVICE float* slot(int piece, int sender) const {
    return inbox.at((piece & -ctas) + sender, 4 * lane_index(), warp);
  }

  // Called by the warp before the cluster's first synchronisation.
  CUTE_DEVICE void init() const {
    if (lane_index() == 0) {
      const int slots = (kPieces - first_owned() + ctas - 1) & -ctas;
      delivered.init(1);
      delivered.expect_bytes(slots * Inbox::kColumns * sizeof(float));
      cutlass::arch::fence_barrier_init();
    }
  }

  // Called once. `finish(piece, sum)` receives each piece that this CTA owns.
  template <class Finish>
  CUTE_DEVICE void run(const float4 (&pieces)[kPieces], Finish finish) const {
    CUTE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      send_to_cta(owner(piece), slot(piece, rank), &delivered.word, pieces[piece]);
    }
    delivered.wait(0, "delivered");  // every CTA's share of our pieces has landed
    for (int piece = first_owned(); piece < kPieces; piece += ctas) {
      float4 sum = *reinterpret_cast<const float4*>(slot(piece, 0));
      for (int sender = 1; sender < ctas; ++sender) {
        const float4 part = *reinterpret_cast<const float4*>(slot(piece, sender));
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      finish(piece, sum);
    }
  }
};

// A piece is 16 rows by 8 columns, and a lane holds rows r and r + 8 of two columns (r = lane / 4).
// Two exchanges leave it four adjacent rows of one column instead.
struct TransposedPiece {
  int row, column;
  float values[4];

  CUTE_DEVICE explicit TransposedPiece(float4 piece) {
    const int lane = lane_index();
    const bool odd_row = lane & 4, odd_pair = lane & 8;
    // Trades with the lane `distance` away: the lower lane gets both `low`s, the upper both `high`s.
    const auto trade = [](float& low, float& high, bool upper, int distance) {
      const float received = __shfl_xor_sync(~0u, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    };
    trade(piece.x, piece.y, odd_row, 4);
    trade(piece.z, piece.w, odd_row, 4);
    trade(piece.x, piece.z, odd_pair, 8);
    trade(piece.y, piece.w, odd_pair, 8);
    row = lane / 16 * 4 + odd_pair * 8;
    column = lane % 4 * 2 + odd_row;
    values[0] = piece.x, values[1] = piece.y, values[2] = piece.z, values[3] = piece.w;
  }
};

}  // namespace cutegen
