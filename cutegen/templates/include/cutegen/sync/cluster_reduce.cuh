// Split-K reduction across a cluster, through distributed shared memory. The order of the sum is fixed: the owner's
// share, then the other CTAs' by rank.
#pragma once

#include "cutegen/arch/tma.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

// A warp's accumulator is kPieces pieces of four values per lane. Each piece has one owner among the CTAs, and the same
// warp of every other CTA sends its share there, into a slot of its own. A CTA only writes to its peer CTAs and waits
// for everything that is written to it, so it can exit as soon as it is done.
template <int kPieces, class Inbox, class Barrier>
struct ClusterReduce {
  Inbox& inbox;
  Barrier& delivered;
  int warp, rank, ctas;  // ctas is a power of two

  // Warps start from different owners, so that a single piece each still spreads over the cluster.
  CUTE_DEVICE int owner(int piece) const { return (piece + warp) & (ctas - 1); }
  CUTE_DEVICE int first_owned() const { return (rank - warp) & (ctas - 1); }

  CUTE_DEVICE float* slot(int piece, int sender) const {
    const int earlier_pieces = piece >> (__ffs(ctas) - 1);  // of the same owner
    const int index = earlier_pieces * (ctas - 1) + sender - (sender > owner(piece));
    return inbox.at(index, 4 * lane_index(), warp);
  }

  // The warp calls this before publish_barriers.
  CUTE_DEVICE void init() const {
    if (lane_index() == 0) {
      delivered.init(1);
      cutlass::arch::fence_barrier_init();
    }
  }

  // Reduces the pieces that this CTA owns among the first `count`, and calls `finish(piece, sum)` on each. In a cluster
  // of more than one CTA, it can be called only once.
  template <class Finish>
  CUTE_DEVICE void run(const float4 (&pieces)[kPieces], Finish finish, int count = kPieces) const {
    if (ctas > 1) {
      CUTE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        if (piece >= count || owner(piece) == rank) continue;
        send_to_cta(owner(piece), slot(piece, rank), &delivered.word, pieces[piece]);
      }
      const int owned = (count - first_owned() + ctas - 1) >> (__ffs(ctas) - 1);
      if (lane_index() == 0) delivered.expect_bytes(owned * (ctas - 1) * Inbox::kColumns * sizeof(float));
      delivered.wait(0, "delivered");  // the other CTAs' shares of our pieces have landed
    }
    CUTE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece >= count || owner(piece) != rank) continue;
      float4 sum = pieces[piece];
      const float4* share = reinterpret_cast<const float4*>(slot(piece, 0));
      CUTE_UNROLL
      for (int other = 0; other < Inbox::kRows; ++other) {
        if (other == ctas - 1) break;
        const float4 part = share[other * Inbox::kColumns / 4];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      finish(piece, sum);
    }
  }
};

}  // namespace cutegen
