// Hybrid data-parallel and stream-K scheduler. It is plain C++, so tests run it on the host.
//
// CTAs take whole tiles for every full wave. The K blocks of the remaining tiles are laid end to end and divided into
// even ranges, one per CTA. A range covers parts of one tile or of two.
#pragma once

#include "cutegen/scheduler/tile_order.cuh"

namespace cutegen {

// One CTA's split of a tile.
struct TileSplit {
  BlockRange blocks;
  int parts = 1, own = 0;  // the tile's number of splits, and this one's index in the order of K
  int counter = 0;         // the index of the counter of finished splits; below the number of CTAs
  int first_slot = 0;      // the splits take consecutive workspace slots; below twice the number of CTAs
};

struct StreamK {
  int tiles, blocks;
  int least;  // the fewest K blocks in a CTA's range; 0 turns stream-K off
  int ctas;

  // Calls `visit(tile, split)` for each of the CTA's tiles.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(int cta, Visit visit) const {
    const int left = least ? unsigned(tiles) % ctas : 0, whole = tiles - left;
    const unsigned even = unsigned(left * blocks + ctas - 1) / ctas, length = int(even) > least ? even : least;
    int begin = cta * length;
    const int end = begin + int(length) < left * blocks ? begin + length : left * blocks;
    for (int index = cta; index < whole || begin < end; index += ctas) {
      TileSplit part{{0, blocks}};
      int tile = index;
      if (index >= whole) {
        const int rank = unsigned(begin) / blocks, start = rank * blocks,
                  stop = start + blocks < end ? start + blocks : end;
        const int first = start / length, last = (start + blocks - 1) / length;
        part = {{begin - start, stop - start}, last - first + 1, cta - first, rank, first + rank};
        tile = whole + rank, begin = stop;
      }
      visit(tile, part);
    }
  }
};

}  // namespace cutegen
