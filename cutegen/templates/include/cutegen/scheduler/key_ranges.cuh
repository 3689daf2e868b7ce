// The keys that a query sees, and the KV blocks that a tile needs. It is plain C++, so tests run it on the host.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// Causal, sliding-window and chunked masks, aligned bottom-right: query i has position i + kv_len - q_len, which is
// negative if there are more queries than keys. Without kLocal, every query sees the first key.
template <bool kLocal>
struct MaskBounds {
  int right;      // visible keys after the query's own position
  int left = 0;   // visible keys before it
  int chunk = 0;  // the chunk size, or 0 for none

  // Returns the keys that a query sees. Neither end decreases as the position increases.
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

// The KV blocks of a tile of queries. They start at the first key that the tile sees, or at the start of that key's TMA
// box in a paged cache. With `aligned` they start at a multiple of the block size, so that a query's keys fall into the
// same blocks whichever tile it is in.
//
// Boxes are aligned within their pages, where `origin` slots of left padding precede the first key. The first block may
// then start at a negative key, which only a kernel with kLocal masks.
struct KeyBlocks {
  int first_key, count;
  int first_seen;
  Span clear;  // the blocks whose keys every query of the tile sees

  // A tile that sees no key gets one fully masked block past the end.
  template <int kBlockKeys, class MaskBounds>
  CUTEGEN_ANYWHERE static KeyBlocks of(const MaskBounds& mask_bounds, Span positions, int keys, int box_keys = 1,
                                       bool aligned = false, int origin = 0) {
    const Span first = mask_bounds.visible(positions.begin, keys), last = mask_bounds.visible(positions.end - 1, keys);
    if (last.end <= first.begin) return {keys, 1, keys, {0, 0}};
    const int slot = origin + first.begin;
    const int start = int(aligned ? unsigned(slot) / kBlockKeys * kBlockKeys : slot & -box_keys) - origin;
    const auto blocks_before = [&](int key) { return key > start ? int(unsigned(key - start) / kBlockKeys) : 0; };
    const Span clear{blocks_before(last.begin + kBlockKeys - 1), blocks_before(first.end)};
    return {start, blocks_before(last.end - 1) + 1, first.begin, clear};
  }
};

}  // namespace cutegen
