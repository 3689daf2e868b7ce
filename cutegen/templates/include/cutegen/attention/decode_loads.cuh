// What feeds decoding's consumers: warps that find the CTA's segments, and gather their pages by cp.async.
#pragma once

#include "cutegen/attention/work.cuh"
#include "cutegen/scheduler/split_kv.cuh"
#include "cutegen/attention/pages.cuh"

namespace cutegen {

// K or V: [page, slot, head], with contiguous columns.
template <class T>
struct Pool {
  Strided<const T, 3> rows;
  int pages, columns;
};

// Each of kWarps warps copies its share of every stage. A stage is K's panels and then V's. What lies past
// the request's keys, the pool's pages or a head's columns becomes zeros, so no unused byte is ever read.
template <int kStepKeys, int kKeyPanels, int kWarps, class Storage>
struct PageLoader {
  using Stage = decltype(Storage::kv);
  using Ring = decltype(Storage::stages);
  using T = typename Stage::Element;
  static constexpr int kKeys = kStepKeys / kWarps, kLookups = (kKeys + 31) / 32;  // a lane finds one key's page in each
  static constexpr int kVector = 16 / sizeof(T), kRowLanes = Stage::kColumns / kVector, kPassKeys = 32 / kRowLanes;
  using Pages = Vector<int, kLookups>;

  Storage& shared;
  const int warp;
  const PageTable& table;
  const Pool<T> k, v;
  typename Ring::Cursor at = {};

  CUTE_DEVICE Pages look_up(const Segment& segment, int key) const {
    Pages found;
    CUTE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      found.value[i] = table.page_of(segment.sequence, key + (32 * i + lane_index()) % kKeys, segment.keys);
    }
    return found;
  }

  // With kHalfVectors, a head may end halfway through a vector, which takes more instructions.
  template <bool kHalfVectors>
  CUTE_DEVICE void copy(int kv_head, int key, const Pages& pages) const {
    using Copy = typename Ring::template Copy<16>;
    const int own_row = lane_index() / kRowLanes, own_column = lane_index() % kRowLanes * kVector;
    const T *key_head = k.rows.at(0, 0, kv_head) + own_column, *value_head = v.rows.at(0, 0, kv_head) + own_column;
    CUTE_UNROLL
    for (int first = 0; first < kKeys; first += kPassKeys) {
      const unsigned page = __shfl_sync(~0u, pages.value[first / 32], first % 32 + own_row);
      const unsigned slot = table.slot_of(key + first + own_row);
      const T* row = shared.kv.at(warp * kKeys + first % 8 + own_row, own_column, at.stage) + first / 8 * 8 * Stage::kColumns;
      CUTE_UNROLL
      for (int panel = 0; panel < Stage::kRows / kStepKeys; ++panel) {
        const bool is_key = panel < kKeyPanels;
        const int column = (is_key ? panel : panel - kKeyPanels) * Stage::kColumns;
        const int columns = (is_key ? k.columns : v.columns) - column - own_column;
        const T* source = (is_key ? pool_row(key_head, k.rows.stride, page, slot) : pool_row(value_head, v.rows.stride, page, slot)) + column;
        const uint32_t target = cute::cast_smem_ptr_to_uint(row + panel * kStepKeys * Stage::kColumns);
        if constexpr (kHalfVectors) {
          Copy::copy(target, source, page < k.pages ? clamped(columns, 0, 16) : 0);
        } else {
          Copy::copy_or_zero(target, source, page < k.pages && columns > 0);
        }
      }
    }
  }

  // Calls `meanwhile` while the first page numbers are on their way.
  template <class Meanwhile>
  CUTE_DEVICE void load(const Segment& segment, Meanwhile meanwhile) {
    int key = segment.key + warp * kKeys;
    Pages next = look_up(segment, key);
    meanwhile();
    CUTE_NO_UNROLL
    for (const int end = segment.end(kStepKeys) + warp * kKeys; key < end; key += kStepKeys, at.advance()) {
      const Pages pages = next;
      next = look_up(segment, key + kStepKeys);
      shared.stages.wait_empty(at);  // the consumers have read the stage's old keys and values
      if (sizeof(T) == 1 && (k.columns | v.columns) % 16) {
        copy<true>(segment.kv_head, key, pages);
      } else {
        copy<false>(segment.kv_head, key, pages);
      }
      shared.stages.arrive_after_copies(at);
    }
  }
};

// Memory would be idle while the loaders work out their runs. So kThreads other threads of each CTA ask L2 for a line
// each of the requests' first keys and values, and for the queries. That pays only where there are no more items than
// CTAs: otherwise most requests start much later.
template <int kThreads, class T, class Element>
CUTE_DEVICE void head_start(const Requests& requests, const PageTable& table, Pool<T> k, Pool<T> v, Strided<const Element, 3> q) {
  constexpr int kLine = 128 / sizeof(T), kQueryLine = 128 / sizeof(Element);
  const unsigned kv_heads = requests.line_heads << requests.line_shift, heads = kv_heads * requests.group;
  if (requests.size * kv_heads > gridDim.x) return;

  const unsigned key_lines = (k.columns + kLine - 1) / kLine, lines = key_lines + (v.columns + kLine - 1) / kLine;
  const unsigned sequence = blockIdx.x % requests.size, index = blockIdx.x / requests.size * kThreads + threadIdx.x;
  const int key = index / (lines * kv_heads), head = index / lines % kv_heads, line = index % lines, slot = table.slot_of(key);
  const T* first_page = line < key_lines ? k.rows.at(0, slot, head) + line * kLine : v.rows.at(0, slot, head) + (line - key_lines) * kLine;
  const int64_t page_stride = line < key_lines ? +k.rows.stride[0] : +v.rows.stride[0];
  const int* entry = table.entries.at(sequence, min(key, requests.keys.rows - 1) >> table.shift);

  const unsigned query = blockIdx.x * (kThreads / 4) + threadIdx.x / 4, token = query / heads, column = threadIdx.x % 4 * kQueryLine;
  const unsigned outer = token / requests.queries.rows;
  const Element* queries = q.at(outer, token % requests.queries.rows, query % heads) + column;

  wait_for_predecessor();
  const int length = requests.keys.bounds[sequence * requests.keys.stride];
  const unsigned page = *entry;
  if (outer < (requests.queries.bounds ? 1 : requests.size) && column < k.columns) prefetch_to_l2(queries);
  if (key < length && page < k.pages) prefetch_to_l2(first_page + page * page_stride);
}

// Every loader warp runs this, and the first describes each segment to the consumers, which need no wait of
// their own for the predecessor. If that is this call's own prefill kernel, the inputs are ready once it has
// admitted this one, and the wait only has to keep the successor behind both.
//
// A read that misses L2 queues behind all the keys in flight, so the small inputs are asked for early.
template <int kItemRows, int kStepKeys, class Loader, class Band, class Element>
CUTE_DEVICE void load_segments(Loader loader, const Requests& requests, const Band& band, Strided<const Element, 3> q,
                               bool follows_prefill) {
  auto& shared = loader.shared;
  unsigned number = 0;  // of the segment
  const auto prefetch_inputs = [&](const Segment& segment) {
    if (lane_index() < min(segment.rows, 32)) {
      const int token = segment.token_of(lane_index(), requests.group);
      const Element* row = q.at(segment.sequence, segment.q_row + token, segment.head_of(lane_index(), token, requests.group));
      for (int column = 0; column < loader.k.columns; column += 32) prefetch(row + column);
    }
    loader.table.prefetch_entries(segment.sequence, {segment.key, segment.end(kStepKeys)});
    if (segment.sequence + 1 < requests.size) loader.table.prefetch_entries(segment.sequence + 1, {0, 1});
  };

  // While the lengths are on their way, the CTAs share out the start of each row of the table.
  const int page = blockIdx.x / requests.size * 32;
  const int* entry = loader.table.entries.at(blockIdx.x % requests.size, page);
  asm volatile("" :: "r"(requests.inverse), "l"(entry));  // these are worked out ahead of the wait
  follows_prefill ? __threadfence() : wait_for_predecessor();
  admit_successor();
  if (page < requests.keys.rows >> loader.table.shift) prefetch(entry);

  EvenShares<ThisWarp, kItemRows, kStepKeys, Band>{requests, band}.walk(blockIdx.x, [&](const Segment& segment) {
    loader.load(segment, [&] {
      if (loader.warp == 0) post_work(shared, number, [&] { return segment; });
      if (loader.warp == 1 && number > 0) prefetch_inputs(segment);
    });
    ++number;
  });
  if (loader.warp == 0) post_work(shared, number, [] { return Segment{}; });
  cp_async_drain();
  if (follows_prefill) wait_for_predecessor();
}

}  // namespace cutegen
