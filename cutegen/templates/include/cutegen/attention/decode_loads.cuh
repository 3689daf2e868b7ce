// The paged KV cache as the decode kernel reads it, and the prefetch of its first pages.
#pragma once

#include "cutegen/attention/pages.cuh"
#include "cutegen/attention/work.cuh"
#include "cutegen/scheduler/split_kv.cuh"

namespace cutegen {

// K or V: [page, slot, head], with contiguous columns.
template <class T>
struct Pool {
  Strided<const T, 3> rows;
  int pages, columns;
};

// DRAM would be idle while the producers compute their split-KV schedule. So kThreads other threads of each CTA
// prefetch into L2 one cache line each of the requests' first keys and values, and the queries. That pays only if there
// are no more work items than CTAs, because otherwise most requests start much later.
template <int kThreads, class T, class Element>
CUTE_DEVICE void prefetch_first_pages(const Requests& requests, const PageTable& table, Pool<T> k, Pool<T> v,
                                      Strided<const Element, 3> q) {
  constexpr int kLine = 128 / sizeof(T), kQueryLine = 128 / sizeof(Element);
  const unsigned kv_heads = requests.head_group_heads << requests.head_group_shift, heads = kv_heads * requests.group;
  if (requests.size * kv_heads > gridDim.x) return;

  const unsigned key_lines = (k.columns + kLine - 1) / kLine, lines = key_lines + (v.columns + kLine - 1) / kLine;
  const unsigned sequence = blockIdx.x % requests.size, index = blockIdx.x / requests.size * kThreads + threadIdx.x;
  const int key = index / (lines * kv_heads), head = index / lines % kv_heads, line = index % lines,
            slot = table.size.slot_of(key);
  const T* first_page = line < key_lines ? k.rows.at(0, slot, head) + line * kLine
                                         : v.rows.at(0, slot, head) + (line - key_lines) * kLine;
  const int64_t page_stride = line < key_lines ? +k.rows.stride[0] : +v.rows.stride[0];
  const int* entry = table.entries.at(sequence, table.size.index_of(min(key, requests.keys.rows - 1)));

  const unsigned query = blockIdx.x * (kThreads / 4) + threadIdx.x / 4, token = query / heads,
                 column = threadIdx.x % 4 * kQueryLine;
  const unsigned outer = token / requests.queries.rows;
  const Element* queries = q.at(outer, token % requests.queries.rows, query % heads) + column;

  pdl_wait();
  const int length = requests.keys.bounds[sequence * requests.keys.stride];
  const unsigned page = *entry;
  if (outer < (requests.queries.bounds ? 1 : requests.size) && column < k.columns) prefetch_to_l2(queries);
  if (key < length && page < k.pages) prefetch_to_l2(first_page + page * page_stride);
}

}  // namespace cutegen
