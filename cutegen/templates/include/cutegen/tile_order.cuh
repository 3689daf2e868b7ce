// Which CTA computes what. Plain C++, so the tests run it on the host.
#pragma once

#ifdef __CUDACC__
#define CUTEGEN_ANYWHERE __host__ __device__ __forceinline__
#else
#define CUTEGEN_ANYWHERE inline
#endif

namespace cutegen {

// A tile's first token and first weight row.
struct Origin {
  int m, n;
};

// The half-open range of K blocks that a CTA sums.
struct BlockRange {
  int begin, end;
};

// Clusters take their tiles in turn. The order runs down a band of `band` rows of clusters before it
// moves along N, so the tiles in flight form a compact patch and share their operands in L2. Odd
// bands run backwards and start on the weights that the last one left there.
//
// A cluster at the edge may hold a CTA whose tile lies outside the output. That CTA still loads its
// share for its peer; TMA gives it zeros and drops its stores.
template <int kTileM, int kTileN, int kClusterM, int kClusterN>
struct BandedOrder {
  static constexpr int kCtas = kClusterM * kClusterN;

  int rows, columns, band, rank;
  int first, step;  // this CTA takes the indices first, first + step, ... below count()

  CUTEGEN_ANYWHERE BandedOrder(int m, int n, int band, unsigned cta, unsigned ctas)
      : rows((m - 1) / (kTileM * kClusterM) + 1), columns((n - 1) / (kTileN * kClusterN) + 1),
        band(band), rank(cta % kCtas), first(cta / kCtas), step(ctas / kCtas) {}

  CUTEGEN_ANYWHERE int count() const { return rows * columns; }

  CUTEGEN_ANYWHERE Origin origin(unsigned index) const {
    const unsigned band_index = index / (band * columns), within = index % (band * columns);
    const int top = band_index * band;
    const unsigned height = rows - top < band ? rows - top : band;
    const int row = top + within % height, along = within / height;
    const int column = band_index % 2 ? columns - 1 - along : along;
    return {(row * kClusterM + rank % kClusterM) * kTileM,
            (column * kClusterN + rank / kClusterM) * kTileN};
  }
};

// The `splits` CTAs of a cluster take the same tile and divide K as evenly as they can.
template <int kTileM, int kTileN>
struct SplitOrder {
  int rows, columns, splits, rank;
  int first, step;

  CUTEGEN_ANYWHERE SplitOrder(int m, int n, unsigned splits, unsigned cta, unsigned ctas)
      : rows((m - 1) / kTileM + 1), columns((n - 1) / kTileN + 1), splits(splits),
        rank(cta % splits), first(cta / splits), step(ctas / splits) {}

  CUTEGEN_ANYWHERE int count() const { return rows * columns; }

  CUTEGEN_ANYWHERE Origin origin(unsigned index) const {
    return {int(index % rows) * kTileM, int(index / rows) * kTileN};
  }

  CUTEGEN_ANYWHERE BlockRange blocks(unsigned k_blocks) const {
    return {int(k_blocks * rank / splits), int(k_blocks * (rank + 1) / splits)};
  }
};

}  // namespace cutegen
