// Sharing out tiles that do not fill a last wave. Plain C++, so the tests run it on the host.
//
// CTAs take whole tiles in turn while there is one for each. The K blocks of the remaining tiles are laid end to
// end and cut into even stripes, one for each CTA. A stripe covers parts of one tile or of two.
#pragma once

#include "cutegen/scheduler/tile_order.cuh"

namespace cutegen {

// A CTA's part of a tile.
struct Part {
  BlockRange blocks;
  int parts = 1, own = 0;  // of the tile, in the order of K
  int counter = 0;         // of the parts that have ended; below the number of CTAs
  int first_slot = 0;      // for their sums, which take successive ones; below twice that number
};

struct Stripes {
  int tiles, blocks;
  int least;  // no stripe has fewer blocks; 0 leaves all tiles whole
  int ctas;

  // Calls `visit(tile, part)` for each of the CTA's.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(int cta, Visit visit) const {
    const int left = least ? unsigned(tiles) % ctas : 0, whole = tiles - left;
    const unsigned even = unsigned(left * blocks + ctas - 1) / ctas, length = int(even) > least ? even : least;
    int begin = cta * length;
    const int end = begin + int(length) < left * blocks ? begin + length : left * blocks;
    for (int index = cta; index < whole || begin < end; index += ctas) {
      Part part{{0, blocks}};
      int tile = index;
      if (index >= whole) {
        const int rank = unsigned(begin) / blocks, start = rank * blocks, stop = start + blocks < end ? start + blocks : end;
        const int first = start / length, last = (start + blocks - 1) / length;
        part = {{begin - start, stop - start}, last - first + 1, cta - first, rank, first + rank};
        tile = whole + rank, begin = stop;
      }
      visit(tile, part);
    }
  }
};

}  // namespace cutegen
