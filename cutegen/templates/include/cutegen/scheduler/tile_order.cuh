// The static tile schedulers of the dense GEMMs. They are plain C++, so tests run them on the host.
#pragma once

#ifdef __CUDACC__
#define CUTEGEN_ANYWHERE __host__ __device__ __forceinline__
#else
#define CUTEGEN_ANYWHERE inline
#endif

namespace cutegen {

constexpr int kBlock = 128;  // the columns of a K block, which is also the side of a scale block

// A tile's first token and first weight row.
struct Origin {
  int m, n;
};

// The half-open range of K blocks that a CTA sums.
struct BlockRange {
  int begin, end;
};

CUTEGEN_ANYWHERE BlockRange share_of_blocks(unsigned blocks, int rank, int splits) {
  return {int(blocks * rank / splits), int(blocks * (rank + 1) / splits)};
}

// A persistent scheduler with L2-aware rasterization. The order runs down a raster group of `group_m` cluster rows
// (Triton's GROUP_M) before it moves along N, so the tiles in flight form a compact patch and share their operands in
// L2. Odd groups run backwards, and so start on the weights that the previous group left there.
//
// A cluster at the edge may hold a CTA whose tile lies outside the output. That CTA keeps in step with its peer CTA,
// and TMA drops its stores.
template <int kTileM, int kTileN>
struct RasterOrder {
  int rows, columns, group_m, ctas, rank;  // a cluster is `ctas` tiles tall
  int first, step;                         // this CTA takes the indices first, first + step, ... below count()

  CUTEGEN_ANYWHERE RasterOrder(int m, int n, int group_m, unsigned ctas, unsigned cta, unsigned grid)
      : rows((m - 1) / (kTileM * ctas) + 1),
        columns((n - 1) / kTileN + 1),
        group_m(group_m),
        ctas(ctas),
        rank(cta % ctas),
        first(cta / ctas),
        step(grid / ctas) {}

  CUTEGEN_ANYWHERE int count() const { return rows * columns; }

  CUTEGEN_ANYWHERE Origin origin(unsigned index) const {
    const unsigned group_index = index / (group_m * columns), within = index % (group_m * columns);
    const int top = group_index * group_m;
    const unsigned height = rows - top < group_m ? rows - top : group_m;
    const int row = top + within % height, along = within / height;
    const int column = group_index % 2 ? columns - 1 - along : along;
    return {(row * ctas + rank) * kTileM, column * kTileN};
  }

  CUTEGEN_ANYWHERE BlockRange blocks(int, int k_blocks) const { return {0, k_blocks}; }
};

// A split-K scheduler: the `splits` CTAs of a cluster take the same tile and divide K as evenly as they can.
template <int kTileM, int kTileN>
struct SplitOrder {
  int rows, columns, splits, rank;
  int first, step;

  CUTEGEN_ANYWHERE SplitOrder(int m, int n, unsigned splits, unsigned cta, unsigned grid)
      : rows((m - 1) / kTileM + 1),
        columns((n - 1) / kTileN + 1),
        splits(splits),
        rank(cta % splits),
        first(cta / splits),
        step(grid / splits) {}

  CUTEGEN_ANYWHERE int count() const { return rows * columns; }

  CUTEGEN_ANYWHERE Origin origin(unsigned index) const {
    return {int(index % rows) * kTileM, int(index / rows) * kTileN};
  }

  CUTEGEN_ANYWHERE BlockRange blocks(int, unsigned k_blocks) const { return share_of_blocks(k_blocks, rank, splits); }
};

}  // namespace cutegen
