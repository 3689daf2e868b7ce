// What feeds decoding's consumers: a scheduler that runs ahead, and loaders that gather pages by cp.async.
#pragma once

#include "cutegen/attention_work.cuh"
#include "cutegen/decode_order.cuh"
#include "cutegen/pages.cuh"

namespace cutegen {

// One warp runs this. No other role touches memory until it has a segment, so it alone waits for the
// predecessor. If that is this call's own prefill kernel, the inputs are ready once it has admitted this one,
// and the wait only has to keep the successor behind both.
template <int kItemRows, int kStepKeys, class Storage, class Band>
CUTE_DEVICE void schedule_segments(Storage& shared, const Requests& requests, const Band& band, const Scales& scales,
                                   const PageTable& table, bool follows_prefill) {
  unsigned number = 0;
  const auto publish = [&](const Segment& segment) {
    const auto at = place_in(shared.tiles, number++);
    shared.tiles.wait_empty(at);  // every role has finished the segment that stood here
    if (lane_index() == 0) work_at<Segment>(shared, at.stage) = segment;
    shared.tiles.arrive(at);
  };
  // Between them the CTAs ask for the start of each row of the table, while the lengths are on their way.
  const int line = blockIdx.x / requests.size * 32;
  const int* entry = table.entries.at(blockIdx.x % requests.size, line);
  follows_prefill ? __threadfence() : wait_for_predecessor();
  admit_successor();
  if (line < requests.keys.rows >> table.shift) prefetch(entry);
  prefetch_lengths(requests.queries, requests.keys, requests.size);

  EvenShares<ThisWarp, kItemRows, kStepKeys, Band>{requests, band}.walk(blockIdx.x, gridDim.x, [&](Segment segment) {
    scales.apply(segment);
    publish(segment);
  });
  publish({});
  if (follows_prefill) wait_for_predecessor();
}

// K or V: [page, slot, head], with contiguous columns.
template <class T>
struct Pool {
  Strided<const T, 3> rows;
  int pages, columns;
};

// Each of kWarps warps copies its share of every stage. A stage is K's panels and then V's. What lies past
// the request's keys, the pool's pages or a head's columns becomes zeros, so no unused byte is ever read.
template <int kStepKeys, int kKeyPanels, int kWarps, class Storage, class T>
CUTE_DEVICE void load_pages(Storage& shared, int warp, const PageTable& table, const Pool<T>& k, const Pool<T>& v) {
  using Stage = decltype(shared.kv);
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  constexpr int kKeys = kStepKeys / kWarps, kLookups = (kKeys + 31) / 32;  // a lane finds one key's page in each
  constexpr int kVector = 16 / sizeof(T), kRowLanes = Stage::kColumns / kVector, kPassKeys = 32 / kRowLanes;
  const int lane = lane_index(), own_row = lane / kRowLanes, own_column = lane % kRowLanes * kVector;
  typename decltype(shared.stages)::Cursor at;

  follow_tiles<Segment>(shared, [&](const Segment segment) {
    const auto look_up = [&](int key) {
      Vector<int, kLookups> found;
      CUTE_UNROLL
      for (int i = 0; i < kLookups; ++i) found.value[i] = table.page_of(segment.sequence, key + (32 * i + lane) % kKeys, segment.keys);
      return found;
    };
    int key = segment.key + warp * kKeys;
    auto next = look_up(key);
    CUTE_NO_UNROLL
    for (int step = 0; step < segment.steps; ++step, key += kStepKeys, at.advance()) {
      const auto pages = next;
      next = look_up(key + kStepKeys);
      shared.stages.wait_empty(at);  // the consumers have read the stage's old keys and values
      CUTE_UNROLL
      for (int first = 0; first < kKeys; first += kPassKeys) {
        const unsigned page = __shfl_sync(~0u, pages.value[first / 32], first % 32 + own_row);
        const unsigned slot = table.slot_of(key + first + own_row);
        const T *key_row = k.rows.at(page, slot, segment.kv_head), *value_row = v.rows.at(page, slot, segment.kv_head);
        CUTE_UNROLL
        for (int panel = 0; panel < Stage::kRows / kStepKeys; ++panel) {
          const bool is_key = panel < kKeyPanels;
          const int column = (is_key ? panel : panel - kKeyPanels) * Stage::kColumns + own_column;
          const int columns = page < k.pages ? (is_key ? k.columns : v.columns) - column : 0;
          const T* source = (is_key ? key_row : value_row) + column;
          const uint32_t target =
              cute::cast_smem_ptr_to_uint(shared.kv.at(warp * kKeys + first + own_row, own_column, at.stage) + panel * kStepKeys * Stage::kColumns);
          if constexpr (sizeof(T) == 2) {
            Copy::copy_or_zero(target, source, columns > 0);
          } else {  // a head may end halfway through a vector
            Copy::copy(target, source, clamped(columns, 0, 16));
          }
        }
      }
      shared.stages.arrive_after_copies(at);
    }
  });
  cp_async_drain();
}

}  // namespace cutegen
