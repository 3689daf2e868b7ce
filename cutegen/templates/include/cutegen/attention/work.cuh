// The tile descriptor of prefill attention, and the scheduler that fills it in.
#pragma once

#include "cutegen/scheduler/prefill_order.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

// GQA packing: a tile's rows are tokens, each with `heads` query heads of one KV head.
struct GqaPack {
  int heads;
  int inverse;  // 2^16 / heads, rounded up

  CUTE_DEVICE int token_of(int row) const { return row * inverse >> 16; }
  CUTE_DEVICE int head_of(int row) const { return row - token_of(row) * heads; }
};

// A tile descriptor. The tile's rows start at `token` and `head`.
struct Work {
  KeyBlocks blocks;  // a count of 0 marks the end of the work
  int sequence, head, kv_head;
  int token, tokens;  // within the sequence
  int position;       // the position of `token` among the keys
  int keys;           // the sequence's KV length
  int outer;          // the sequence in a padded batch, or else 0
  int q_row, k_row;   // where `token` and the sequence's first key lie in their tensors
  float score_scale, value_scale;

  CUTE_DEVICE bool is_end() const { return blocks.count == 0; }
};

// The factors of the softmax scale and of the output scale. Any of the tensors may be null.
struct Scales {
  float score, value;
  Strided<const float, 2> q, k, v;

  CUTE_DEVICE void find(int sequence, int kv_head, float& score_scale, float& value_scale) const {
    const auto read = [&](Strided<const float, 2> scale) { return scale.data ? *scale.at(sequence, kv_head) : 1.0f; };
    score_scale = score * read(q) * read(k);
    value_scale = value * read(v);
  }
};

// A dynamic persistent tile scheduler, run by a whole warp. A CTA's first tile is its own index, and later ones come
// from an atomic counter. With kPaddedPages, a paged cache may have left padding.
template <int kBlockKeys, class MaskBounds, class Rows = Sequences, bool kPaddedPages = false>
struct Scheduler {
  const BatchOf<Rows>& batch;
  const MaskBounds& mask_bounds;
  const Scales& scales;
  int pack_heads;
  TileCounter counter;
  int box_keys = 1;  // the keys per TMA box in a paged cache; the first block starts on a box
  bool aligned_blocks = false;
  LongestFirst<ThisWarp> order = {};

  // Writes the descriptor of tile `index` to `work`, which is in shared memory.
  CUTE_DEVICE void describe(int index, Work& work) {
    const TilePlace place = order.locate(batch, index);
    if (place.sequence < 0) {
      if (lane_index() == 0) work.blocks.count = 0;
    } else if (lane_index() == 0) {
      const Span queries = batch.queries.of(place.sequence), keys = batch.keys.of(place.sequence);
      work.sequence = place.sequence;
      work.head = place.pack * pack_heads;
      work.kv_head = unsigned(place.pack) / batch.packs_per_kv_head;
      const Span tokens = batch.tokens_at(place.level, queries.size());
      work.token = tokens.begin, work.tokens = tokens.size();
      work.position = work.token + keys.size() - queries.size();
      work.keys = keys.size();
      work.outer = batch.queries.bounds ? 0 : place.sequence;
      work.q_row = queries.begin + work.token, work.k_row = keys.begin;
    }
    __syncwarp();  // the rest is read back from shared memory, so that it fits the producer's registers
    if (place.sequence >= 0 && lane_index() == 0) {
      work.blocks = KeyBlocks::of<kBlockKeys>(mask_bounds, {work.position, work.position + work.tokens}, work.keys,
                                              box_keys, aligned_blocks, kPaddedPages ? work.k_row : 0);
      scales.find(work.sequence, work.kv_head, work.score_scale, work.value_scale);
    }
    __syncwarp();
  }
};

// The block iterator for kernels with no custom mask. Every role iterates over a tile's KV blocks from the last to the
// first, and calls `leave` after each.
struct EveryBlock {
  CUTE_DEVICE int before(const Work&, int block) const { return block - 1; }
  CUTE_DEVICE void leave() const {}

  // Returns whether any query of the tile may see this key of the current block, which starts at `first`.
  CUTE_DEVICE bool seen(const Work& work, int first, int key) const {
    return first + key >= work.blocks.first_seen && first + key < work.keys;
  }
};

// EveryBlock for the kernel whose warps run in lockstep.
struct EveryBlockInLockstep {
  CUTE_DEVICE int before(const Work&, int block) const { return block - 1; }
  CUTE_DEVICE void leave() const {}
  CUTE_DEVICE bool seen(int) const { return true; }
};

// Calls `visit(first key, is last block)` for each KV block that the iterator yields.
template <int kBlockKeys, class BlockIterator, class Visit>
CUTE_DEVICE void for_each_block(const Work& work, BlockIterator& block_iter, Visit visit) {
  CUTE_NO_UNROLL
  for (int block = work.blocks.count; block > 0; block_iter.leave()) {
    block = block_iter.before(work, block);
    visit(work.blocks.first_key + block * kBlockKeys, block == 0);
  }
}

}  // namespace cutegen
