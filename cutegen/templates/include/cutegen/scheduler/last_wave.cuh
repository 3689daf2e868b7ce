// Stream-K for the last wave of a persistent GEMM. It is plain C++, so tests run it on the host.
//
// The tiles that do not fill a wave are cut along K, and their splits are dealt out like whole tiles. Unlike in
// stream_k.cuh, every tile is cut at the same K blocks. The CTAs of a wave then still read the same operands at the
// same time; otherwise large tiles would need more bandwidth than memory has.
#pragma once

#include "cutegen/scheduler/stream_k.cuh"

namespace cutegen {

template <int kTileM, int kTileN>
struct LastWaveOrder : RasterOrder<kTileM, kTileN> {
  using Tiles = RasterOrder<kTileM, kTileN>;
  int left, whole;  // the cluster tiles that are split, and those before them
  int splits;

  // The workspace has room for `most_split` cluster tiles.
  CUTEGEN_ANYWHERE LastWaveOrder(const Tiles& tiles, int most_split, int splits) : Tiles(tiles), splits(splits) {
    const int remainder = unsigned(tiles.count()) % tiles.step;
    left = remainder < most_split ? remainder : most_split;
    whole = tiles.count() - left;
  }

  CUTEGEN_ANYWHERE int count() const { return whole + left * splits; }

  CUTEGEN_ANYWHERE Origin origin(int index) const {
    return Tiles::origin(index < whole ? index : whole + unsigned(index - whole) % left);
  }

  CUTEGEN_ANYWHERE TileSplit split(int index, int k_blocks) const {
    if (index < whole) return {{0, k_blocks}};
    const int own = unsigned(index - whole) / left, tile = (index - whole - own * left) * this->ctas + this->rank;
    return {share_of_blocks(k_blocks, own, splits), splits, own, tile, tile * splits};
  }

  CUTEGEN_ANYWHERE BlockRange blocks(int index, int k_blocks) const { return split(index, k_blocks).blocks; }
};

}  // namespace cutegen
