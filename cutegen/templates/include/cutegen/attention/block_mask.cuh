// The block mask of a mask_mod: which parts of the scores it hides, and which it leaves whole.
//
// The table knows no kernel's tiles, so one table serves prefill and decoding on every target. It has a row for each
// *strip* of 256 queries. Strips count back from a sequence's last query, as prefill's tiles do. A strip is divided
// into *cells* of 16 queries and 64 keys, and the 16 cells with the same keys are a *column*. A row holds:
//
//   a label │ a word for each column: its cells' flags │ two words for each column: the keys that any query sees
#pragma once

#include "cutegen/attention/pages.cuh"
#include "cutegen/attention/softmax.cuh"
#include "cutegen/attention/work.cuh"

namespace cutegen {

constexpr int kStripQueries = 256, kCellQueries = 16, kCellKeys = 64;

// In a column's flags, bit i says that cell i has a visible score, and bit 16 + i that it has a hidden one.
constexpr uint32_t kSomeVisible = 0xffff, kSomeHidden = ~kSomeVisible;

// A row starts with a label of what it was built for: the sequence, the strip, q_len and kv_len. A reused table may
// meet other lengths, which only the device knows.
constexpr int kLabelWords = 4;

// The part of the table for up to 256 adjacent queries, which lie in one strip or in two.
struct MaskRows {
  const int* flags[2];  // null if the rows were built for other lengths; every score then needs the mask_mod
  uint32_t cells[2];    // the queries' cells, in both halves of the word
  int columns;

  // Returns the flags of the cells that hold some of these keys, joined by OR. There must be at least one key.
  CUTE_DEVICE uint32_t flags_of(Span keys) const {
    if (!flags[0]) return kSomeVisible | kSomeHidden;
    uint32_t found = 0;
    CUTE_NO_UNROLL
    for (unsigned column = unsigned(keys.begin) / kCellKeys; column * kCellKeys < keys.end; ++column) {
      found |= (flags[0][column] & cells[0]) | (flags[1][column] & cells[1]);
    }
    return found;
  }

  // Returns whether any query of the strips sees this key of the sequence.
  CUTE_DEVICE bool seen(unsigned key) const {
    return !flags[0] || (flags[0][columns + key / 32] | flags[1][columns + key / 32]) >> key % 32 & 1;
  }
};

struct BlockMask {
  Strided<const int, 2> rows;  // [KV head, row]; the words of a row are contiguous
  int columns;
  int sequence_rows;  // from a sequence's first row to the next one's, beside those that its start in q adds

  // Returns the rows for some tokens of a sequence, whose queries start at row `q_row` of q. A whole warp calls this,
  // and meanwhile prefetches the flags from `first_key` on.
  CUTE_DEVICE MaskRows find(int sequence, int kv_head, int q_row, int queries, int keys, Span tokens,
                            int first_key) const {
    const unsigned ends[] = {unsigned(queries - tokens.end), unsigned(queries - 1 - tokens.begin)};
    const int* first_row = rows.at(kv_head, unsigned(q_row) / kStripQueries + sequence * sequence_rows);
    const auto row_of = [&](unsigned query) { return first_row + query / kStripQueries * rows.stride[1]; };

    // Half of the lanes take each end's strip, and each lane checks one word of its label.
    const unsigned lane = fresh_lane(), own = lane < 16 ? ends[0] : ends[1], word = lane % kLabelWords;
    const int label = word == 0   ? (sequence_rows ? sequence : 0)
                      : word == 1 ? own / kStripQueries
                      : word == 2 ? queries
                                  : keys;
    const int* row = row_of(own);
    const int found_label = row[word];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const unsigned column = unsigned(max(first_key, 0)) / kCellKeys + 8 * (lane % 16 + 16 * half);
      if (column * kCellKeys < keys) prefetch_to_l1(row + kLabelWords + column);
    }
    const bool fits = __all_sync(~0u, found_label == label);

    MaskRows found{{row_of(ends[0]) + kLabelWords, row_of(ends[1]) + kLabelWords}, {}, columns};
    const uint32_t from_first = kSomeVisible << ends[0] % kStripQueries / kCellQueries & kSomeVisible;
    const uint32_t to_last = (2u << ends[1] % kStripQueries / kCellQueries) - 1;
    const bool one_strip = ends[0] / kStripQueries == ends[1] / kStripQueries;
    found.cells[0] = (one_strip ? from_first & to_last : from_first) * 0x10001;
    found.cells[1] = one_strip ? 0 : to_last * 0x10001;
    if (!fits) found.flags[0] = nullptr;
    return found;
  }
};

// A prefill tile's descriptor under a mask_mod, with two bits for each of its KV blocks. In a tile of more than
// 32 * kWords blocks, a bit stands for 2^shift of them.
struct MaskedWork : Work {
  static constexpr int kWords = 16;
  struct alignas(8) Bits {
    uint32_t visible, partial;  // some score is visible; some score is hidden
  };

  alignas(8) int skipped;  // the hidden blocks ahead of block 0, which have bits too
  int shift;
  Span whole;  // a run of blocks that need no mask at all; most masks leave a tile only one
  MaskRows rows;
  Bits bits[kWords];

  // Completes the descriptor, and narrows its blocks to the first and the last visible one. A whole warp calls this.
  template <int kBlockKeys>
  CUTE_DEVICE void drop_hidden_blocks(const BlockMask& block_mask) {
    if (is_end()) return;
    const MaskRows found = block_mask.find(sequence, kv_head, q_row - token, token + keys - position, keys,
                                           {token, token + tokens}, blocks.first_key);
    if (lane_index() == 0) rows = found, shift = 32 - __clz(unsigned(blocks.count - 1) / (32 * kWords));
    __syncwarp();  // these are read back from shared memory, so that the loop fits the producer's registers
    int lowest = -1, highest = -1;
    CUTE_NO_UNROLL
    for (int first = 0; first << shift < blocks.count; first += 32) {
      const int begin = min(first + lane_index() << shift, blocks.count), end = min(begin + (1 << shift), blocks.count);
      const Span own{max(blocks.first_key + begin * kBlockKeys, 0), min(blocks.first_key + end * kBlockKeys, keys)};
      const uint32_t flags = own.size() > 0 ? rows.flags_of(own) : 0;
      const Bits word{__ballot_sync(~0u, flags & kSomeVisible), __ballot_sync(~0u, flags & kSomeHidden)};
      if (lane_index() == 0) bits[first / 32] = word;
      if (word.visible && lowest < 0) lowest = first + __ffs(word.visible) - 1;
      if (word.visible) highest = first + 31 - __clz(word.visible);
    }
    __syncwarp();  // every lane has read the blocks that lane 0 now narrows
    if (lane_index() == 0) keep<kBlockKeys>(lowest, highest);
    __syncwarp();
  }

 private:
  // Keeps the blocks of these bits. A tile that sees no key gets one fully masked block, as in KeyBlocks::of.
  template <int kBlockKeys>
  CUTE_DEVICE void keep(int lowest, int highest) {
    if (lowest < 0) {
      blocks = {keys, 1, keys, {0, 0}}, skipped = 0, bits[0] = {1, 0}, whole = {0, 0};
    } else {
      skipped = lowest << shift;
      blocks = {blocks.first_key + skipped * kBlockKeys,
                min(highest + 1 << shift, blocks.count) - skipped,
                blocks.first_seen,
                {blocks.clear.begin - skipped, blocks.clear.end - skipped}};
      const int begin = next_bit(lowest, highest, true), end = next_bit(begin, highest, false);
      whole = {max((begin << shift) - skipped, blocks.clear.begin), min((end << shift) - skipped, blocks.clear.end)};
    }
  }

  // Returns the first bit from `bit` on whose blocks are whole, or are not. It is past `highest` if there is none.
  CUTE_DEVICE int next_bit(int bit, int highest, bool is_whole) const {
    CUTE_NO_UNROLL
    for (; bit <= highest; bit = (bit | 31) + 1) {
      const uint32_t word = bits[bit / 32].visible & ~bits[bit / 32].partial;
      if (const uint32_t later = (is_whole ? word : ~word) >> bit % 32) return bit + __ffs(later) - 1;
    }
    return bit;
  }
};

// Masks the scores that `is_visible(row, column)` rejects, with the column counted from the thread's first. A loop
// first packs its results into bits, so that even a long function with loads takes few registers beside the
// accumulators.
template <class Scores, class IsVisible>
CUTE_DEVICE void hide_rejected(Scores& scores, IsVisible is_visible) {
  constexpr int kRowValues = decltype(cute::size(scores))::value / 2, kRoundValues = kRowValues % 8 ? 4 : 8;
  static_assert(kRowValues <= 32);
  uint32_t bits[2] = {};
  CUTE_NO_UNROLL
  for (int first = 0; first < kRowValues; first += kRoundValues) {
    uint32_t round[2] = {};
    CUTE_UNROLL
    for (int i = 0; i < 2 * kRoundValues; ++i) {
      const int row = i % 2, value = i / 2;
      if (is_visible(row, 4 * first + value / 2 * 8 + value % 2)) round[row] |= 1 << value;
    }
    bits[0] |= round[0] << first, bits[1] |= round[1] << first;
  }
  each_value(scores, [&](float& score, int row, int column) {
    if (!(bits[row] & 1u << column / 8 * 2 + column % 2)) score = minus_infinity();
  });
}

// The block iterator under a mask_mod. It yields a tile's visible blocks from the last to the first. Block 0 is always
// one of them, so it still marks the end of a tile.
struct VisibleBlocks {
  bool is_partial;  // whether the mask_mod hides some of the current block's scores

  CUTE_DEVICE int before(const Work& tile, int block) {
    const auto& work = static_cast<const MaskedWork&>(tile);
    unsigned own = block - 1 + work.skipped, bit = own >> work.shift;
    MaskedWork::Bits word = work.bits[bit / 32];
    while (!(word.visible >> bit % 32 & 1)) {
      bit -= min(__clz(word.visible << 31 - bit % 32), bit % 32 + 1);
      own = (bit + 1 << work.shift) - 1;
      word = work.bits[bit / 32];
    }
    is_partial = __any_sync(~0u, word.partial >> bit % 32 & 1);
    return uniform(own - work.skipped);
  }

  CUTE_DEVICE void leave() const {}

  // Returns whether any query may see this key of the current block, which starts at `first`.
  CUTE_DEVICE bool seen(const Work& work, int first, int key) const {
    return EveryBlock{}.seen(work, first, key) &&
           (!is_partial || static_cast<const MaskedWork&>(work).rows.seen(first + key));
  }
};

// VisibleBlocks for the kernel whose warps run in lockstep. It finds a block while the previous one is still in use,
// and `leave` makes it the current block.
template <int kBlockKeys>
struct VisibleBlocksInLockstep {
  static_assert(kBlockKeys <= 64);
  VisibleBlocks next;
  bool is_partial;

  CUTE_DEVICE int before(const Work& work, int block) { return next.before(work, block); }
  CUTE_DEVICE void leave() { is_partial = next.is_partial; }

  // Returns a bit for each key that a query may see, of the block that `before` has last found. It starts at `first`.
  CUTE_DEVICE uint64_t seen_keys(const Work& work, int first) const {
    if (!next.is_partial) return ~0ull;
    uint64_t seen = __ballot_sync(~0u, next.seen(work, first, lane_index()));
    if (kBlockKeys > 32) seen |= uint64_t(__ballot_sync(~0u, next.seen(work, first, 32 + lane_index()))) << 32;
    return seen;
  }
};

}  // namespace cutegen
