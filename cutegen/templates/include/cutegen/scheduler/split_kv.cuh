// Split-KV scheduler, driven by lengths on the device. It is plain C++ over a `Warp`, so tests run it on the host.
//
// A request's rows are its tokens, each with the query heads of one KV head (GQA packing). A work item is one request,
// one KV head and one block of rows; it takes one step per stage of keys. The KV heads are divided into head groups,
// and each group has its own CTAs. A group's items are laid end to end and divided evenly among those CTAs, as in
// stream-K, so only a CTA's first and last items can be split. All groups follow the same schedule, so the heads of one
// page are read at about the same time.
#pragma once

#include "cutegen/scheduler/trimmed.cuh"

namespace cutegen {

template <class Rows>
struct RequestsOf {
  Rows queries, keys;
  int size;
  int head_group_shift;                   // there are 2^head_group_shift head groups
  int head_group_heads, head_group_ctas;  // the KV heads and the CTAs of each
  int group;                              // the GQA ratio: query heads per KV head
  int short_tokens;                       // the prefill kernel takes requests with more queries
  int whole_steps;                        // an item with at most this many steps is never split
  int item_cost;                          // extra steps that model an item's prologue and epilogue

  // This reciprocal replaces a division, which would delay the first load.
  unsigned inverse = ((1u << 31) + head_group_ctas - 1) / head_group_ctas;

  // Returns the steps in each CTA's range: at least an even share of a head group's steps.
  CUTEGEN_ANYWHERE unsigned share_of(unsigned steps) const {
    return 1ull * (steps + head_group_ctas - 1) * inverse >> 31;
  }

  CUTEGEN_ANYWHERE int head_group_of(int cta) const { return cta & ((1 << head_group_shift) - 1); }

  // CTAs that share an item have successive ranks.
  CUTEGEN_ANYWHERE int rank_of(int cta) const {
    return head_group_of(cta) * head_group_ctas + (cta >> head_group_shift);
  }
};

using Requests = RequestsOf<Sequences>;

// Returns a request's KV length, which may still need clamping.
CUTEGEN_ANYWHERE int length_of(const Sequences& keys, int sequence) { return keys.bounds[sequence * keys.stride]; }
CUTEGEN_ANYWHERE int length_of(const TrimmedSequences& keys, int sequence) { return keys.of(sequence).size(); }

// One CTA's part of a work item. Its keys count from the end of any left padding.
struct Split {
  int steps;  // 0 marks the end of the work
  int key;    // the first key of the first step
  int sequence, kv_head;
  int first_row, rows;  // among the request's rows
  int q_row, tokens;    // where the request's queries start in their tensor, and their number
  int keys;             // the request's KV length
  int before, after;    // the item's steps that other CTAs take
  int range_steps;      // the steps in each CTA's range

  CUTEGEN_ANYWHERE bool is_end() const { return steps == 0; }
  CUTEGEN_ANYWHERE int end(int step_keys) const { return clamped(key + steps * step_keys, 0, keys); }
  CUTEGEN_ANYWHERE int token_of(int row, int group) const { return unsigned(first_row + row) / group; }
  CUTEGEN_ANYWHERE int head_of(int row, int token, int group) const {
    return (kv_head - token) * group + first_row + row;
  }
};

template <class Warp, int kItemRows, int kStepKeys, class MaskBounds, class Rows = Sequences>
struct SplitKvScheduler {
  const RequestsOf<Rows>& requests;
  const MaskBounds& mask_bounds;

  struct Request {
    Span queries, keys;  // `keys` are those that any of its queries sees
    int row_blocks, item_steps, steps;
  };

  // Describes a request. A request without keys still takes one step, to write its zeros.
  CUTEGEN_ANYWHERE Request request(int sequence) const {
    const int length = length_of(requests.keys, sequence);  // in flight beside the bounds
    const Span queries = requests.queries.of(sequence);
    const int keys = clamped(length, 0, requests.keys.rows),
              first = mask_bounds.visible(keys - queries.size(), keys).begin;
    const unsigned rows = queries.size() <= requests.short_tokens ? queries.size() * requests.group : 0;
    const int row_blocks = (rows + kItemRows - 1) / kItemRows;
    const int item_steps = (keys > first ? unsigned(keys - first + kStepKeys - 1) / kStepKeys : 1) + requests.item_cost;
    return {queries, {first, keys}, row_blocks, item_steps, requests.head_group_heads * row_blocks * item_steps};
  }

  // Returns a request's steps without a branch, so that the loads of several calls can overlap.
  CUTEGEN_ANYWHERE int steps_of(int sequence) const {
    return request(sequence < requests.size ? sequence : 0).steps * (sequence < requests.size);
  }

  // Calls `visit(split)` for each of the CTA's splits.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(int cta, Visit visit) const {
    const int chunk = unsigned(requests.size + 31) / 32;  // a lane's requests are adjacent, and so share their sectors
    typename Warp::PerLane steps;
    const unsigned total = Warp::sum([&](int lane) {
      steps[lane] = chunk % 2 ? steps_of(lane * chunk) : 0;
#pragma unroll 1
      for (int i = chunk % 2; i < chunk; i += 2) {
        steps[lane] += steps_of(lane * chunk + i) + steps_of(lane * chunk + i + 1);
      }
      return steps[lane];
    });
    const unsigned range_steps = requests.share_of(total);
    const int begin = (cta >> requests.head_group_shift) * range_steps, end = clamped(begin + range_steps, 0, total);
    if (begin >= end) return;

    Leading passed = requests.size > 1 ? leading_within<Warp>(steps, begin) : Leading{0, 0};
    int sequence = passed.lanes * chunk, start = passed.sum;  // the request's first step
    while (chunk > 1 && sequence < requests.size) {
      Warp::each([&](int lane) { steps[lane] = steps_of(sequence + lane); });
      passed = leading_within<Warp>(steps, begin - start);
      sequence += passed.lanes, start += passed.sum;
      if (passed.lanes < 32) break;
    }

    for (; start < end && sequence < requests.size; ++sequence) {
      const Request own = request(sequence);
      const bool whole = own.item_steps <= requests.whole_steps + requests.item_cost;
      const int skipped = begin - start + (whole ? own.item_steps - 1 : 0);
      unsigned item = 0;
      if (skipped >= own.item_steps) item = unsigned(skipped) / own.item_steps;
      for (int first = start + item * own.item_steps; first < start + own.steps && first < end;
           first += own.item_steps, ++item) {
        const int last = first + own.item_steps;
        const Span part{first < begin ? begin : first, whole || last < end ? last : end};
        const int head = own.row_blocks == 1 ? item : item / own.row_blocks,
                  first_row = (item - head * own.row_blocks) * kItemRows;
        const int kv_head = (head << requests.head_group_shift) + requests.head_group_of(cta);
        visit(Split{part.size(), own.keys.begin + (part.begin - first) * kStepKeys, sequence, kv_head, first_row,
                    clamped(own.queries.size() * requests.group - first_row, 0, kItemRows), own.queries.begin,
                    own.queries.size(), own.keys.end, part.begin - first, last - part.end, int(range_steps)});
      }
      start += own.steps;
    }
  }
};

// The tree that merges an item's splits. The last of each kFanIn siblings to arrive merges them, and their results are
// merged in the same way. The order of each sum is fixed.
struct MergeTree {
  static constexpr int kFanIn = 16, kMostCtas = kFanIn * kFanIn;
  static constexpr int kCounters = kMostCtas + kFanIn, kSlots = 2 * kCounters;

  unsigned first_rank;
  int parts, own;  // at this level
  int level = 0;

  CUTEGEN_ANYWHERE static MergeTree of(const Split& split, int rank) {
    if (split.before + split.after == 0) return {0, 1, 0};
    const auto ctas_for = [&](unsigned steps) { return int((steps + split.range_steps - 1) / split.range_steps); };
    const int earlier = ctas_for(split.before);
    return {unsigned(rank - earlier), earlier + 1 + ctas_for(split.after), earlier};
  }

  CUTEGEN_ANYWHERE bool done() const { return parts == 1; }
  CUTEGEN_ANYWHERE int first_sibling() const { return own / kFanIn * kFanIn; }
  CUTEGEN_ANYWHERE int siblings() const { return clamped(parts - first_sibling(), 1, kFanIn); }
  CUTEGEN_ANYWHERE int index_of(int part) const {
    return (level ? kMostCtas + first_rank / kFanIn : first_rank) + part;
  }

  // An item's last part may have the index of the next one's first, so first parts have slots of their own.
  CUTEGEN_ANYWHERE int slot_of(int part) const { return index_of(part) + (part == 0) * kCounters; }

  // Returns the siblings' arrival counter. There are at least two, so the first of them is never an item's last part.
  CUTEGEN_ANYWHERE int counter() const { return index_of(first_sibling()); }

  CUTEGEN_ANYWHERE MergeTree above() const {
    return {first_rank, (parts + kFanIn - 1) / kFanIn, own / kFanIn, level + 1};
  }
};

}  // namespace cutegen
