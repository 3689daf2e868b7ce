// Which keys a query sees. Plain C++, so the tests run it on the host.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// Causal masks, windows and chunks. A query's position is counted so that the last query stands on the
// last key, which makes it negative where there are more queries than keys. Without kLocal, every
// query sees the first key.
template <bool kLocal>
struct Band {
  int right;      // keys past the query's own position
  int left = 0;   // keys before it
  int chunk = 0;  // or 0 for none

  // Both ends rise with the position.
  CUTEGEN_ANYWHERE Span visible(int position, int keys) const {
    Span span{0, clamped(position + right + 1, 0, keys)};
    if constexpr (kLocal) {
      span.begin = clamped(position - left, 0, keys);
      if (chunk) {
        const int start = position < 0 ? -chunk : position - int(unsigned(position) % chunk);
        span = {clamped(start, span.begin, keys), clamped(start + chunk, 0, span.end)};
      }
    }
    return span;
  }
};

// The blocks of keys that a tile of queries visits. They start at the first key that it sees, or at
// the start of that key's box in a paged cache. With `aligned` they start at a multiple of their size, so
// that a query's keys fall into the same blocks whichever tile it is in.
struct KeyBlocks {
  int first_key, count;
  int first_seen;
  Span clear;  // the blocks whose keys every query of the tile sees

  // A tile that sees nothing gets one block past the end, which is all hidden.
  template <int kBlockKeys, class Band>
  CUTEGEN_ANYWHERE static KeyBlocks of(const Band& band, Span positions, int keys, int box_keys = 1, bool aligned = false) {
    const Span first = band.visible(positions.begin, keys), last = band.visible(positions.end - 1, keys);
    if (last.end <= first.begin) return {keys, 1, keys, {0, 0}};
    const int start = aligned ? unsigned(first.begin) / kBlockKeys * kBlockKeys : first.begin & -box_keys;
    const auto blocks_before = [&](int key) { return key > start ? int(unsigned(key - start) / kBlockKeys) : 0; };
    const Span clear{blocks_before(last.begin + kBlockKeys - 1), blocks_before(first.end)};
    return {start, blocks_before(last.end - 1) + 1, first.begin, clear};
  }
};

}  // namespace cutegen
