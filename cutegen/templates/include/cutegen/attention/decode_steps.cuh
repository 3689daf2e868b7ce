// The steps of a split that a mask_mod leaves visible.
#pragma once

#include "cutegen/attention/block_mask.cuh"
#include "cutegen/scheduler/split_kv.cuh"

namespace cutegen {

// Each producer and consumer warp of the decode kernel reads the block mask for itself, 32 steps at a time, so they all
// skip the same steps. A whole warp calls the methods.
template <int kStepKeys>
struct VisibleSteps {
  const BlockMask& block_mask;
  const Split& split;
  int group;
  int first = split.key - 32 * kStepKeys;  // the first key of the 32 steps that the words cover
  uint32_t visible = 0, partial = 0;

  CUTE_DEVICE MaskRows rows(int key) const {
    const Span tokens{split.token_of(0, group), split.token_of(split.rows - 1, group) + 1};
    return block_mask.find(split.sequence, split.kv_head, split.q_row, split.tokens, split.keys, tokens, key);
  }

  // Returns the first key of the first visible step from `key` on, or else a key past the split's end.
  CUTE_DEVICE int from(int key) {
    CUTE_NO_UNROLL
    for (const int end = split.end(kStepKeys); key < end; key = first + 32 * kStepKeys) {
      if (key >= first + 32 * kStepKeys) {
        first = key;
        const MaskRows own_rows = rows(key);
        const int own = key + lane_index() * kStepKeys;
        const uint32_t flags = own < end ? own_rows.flags_of({own, min(own + kStepKeys, end)}) : 0;
        visible = __ballot_sync(~0u, flags & kSomeVisible), partial = __ballot_sync(~0u, flags & kSomeHidden);
      }
      if (const uint32_t later = visible >> step_of(key)) return key + (__ffs(later) - 1) * kStepKeys;
    }
    return key;
  }

  // Returns whether the mask_mod hides some scores of the step that `from` has last returned.
  CUTE_DEVICE bool is_partial(int key) const { return partial >> step_of(key) & 1; }

  CUTE_DEVICE unsigned step_of(int key) const { return unsigned(key - first) / kStepKeys; }
};

}  // namespace cutegen
