// Even shares of decoding, from lengths on the device. Plain C++ over a `Warp`, so the tests run it on the host.
//
// A request's rows are its tokens, each with the query heads of one KV head. An item is a block of such
// rows, and takes one step for each stage of keys. All items' steps form one line, which is cut into a run
// for each CTA. So a CTA has whole items, and at most a part of one at either end.
#pragma once

#include "cutegen/attention_order.cuh"

namespace cutegen {

struct Requests {
  Sequences queries, keys;
  int size;
  int kv_heads, group;  // the query heads of each
  int short_tokens;     // a request with more is the prefill kernel's
  int least_steps;      // of a run
  int whole_steps;      // an item with no more than these is never cut
};

// A CTA's part of an item.
struct Segment {
  int steps;  // 0 says that no work is left
  int key;    // of the first step
  int sequence, kv_head;
  int first_row, rows;   // among the request's
  int q_row, tokens;     // where the request's queries start in their tensor, and their number
  int keys;              // of the request
  int first_cta, parts;  // the CTAs that share the item
  float score_scale, value_scale;

  CUTEGEN_ANYWHERE bool is_end() const { return steps == 0; }
};

template <class Warp, int kItemRows, int kStepKeys, class Band>
struct EvenShares {
  const Requests& requests;
  const Band& band;

  struct Request {
    Span queries, keys;  // the keys that any of its queries sees
    int row_blocks, item_steps, steps;
  };

  // One without keys still takes a step, to write its zeros.
  CUTEGEN_ANYWHERE Request request(int sequence) const {
    const Span queries = requests.queries.of(sequence);
    const int keys = requests.keys.of(sequence).size(), first = band.visible(keys - queries.size(), keys).begin;
    const unsigned rows = queries.size() <= requests.short_tokens ? queries.size() * requests.group : 0;
    const int row_blocks = (rows + kItemRows - 1) / kItemRows;
    const int item_steps = keys > first ? unsigned(keys - first + kStepKeys - 1) / kStepKeys : 1;
    return {queries, {first, keys}, row_blocks, item_steps, requests.kv_heads * row_blocks * item_steps};
  }

  CUTEGEN_ANYWHERE int steps_of(int sequence) const { return sequence < requests.size ? request(sequence).steps : 0; }

  // Calls `visit(segment)` for each of the CTA's.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(int cta, int ctas, Visit visit) const {
    typename Warp::PerLane steps;
    const unsigned total = Warp::sum([&](int lane) {
      int own = steps[lane] = steps_of(lane);
      for (int sequence = 32 + lane; sequence < requests.size; sequence += 32) own += steps_of(sequence);
      return own;
    });
    const unsigned run = clamped((total + ctas - 1) / ctas, requests.least_steps, 1 << 30);
    const int begin = cta * run, end = clamped(begin + run, 0, total);
    if (begin >= end) return;

    int sequence = 0, start = 0;  // the request's first step
    for (Leading passed{32, 0}; passed.lanes == 32 && sequence < requests.size;) {
      if (sequence) Warp::each([&](int lane) { steps[lane] = steps_of(sequence + lane); });
      passed = leading_within<Warp>(steps, begin - start);
      sequence += passed.lanes, start += passed.sum;
    }

    for (; start < end && sequence < requests.size; ++sequence) {
      const Request own = request(sequence);
      const bool whole = own.item_steps <= requests.whole_steps;
      unsigned item = start < begin ? unsigned(begin - start + (whole ? own.item_steps - 1 : 0)) / own.item_steps : 0;
      for (int first = start + item * own.item_steps; first < start + own.steps && first < end; first += own.item_steps, ++item) {
        const int last = first + own.item_steps;
        const Span part{first < begin ? begin : first, whole || last < end ? last : end};
        const int kv_head = item / own.row_blocks, first_row = (item - kv_head * own.row_blocks) * kItemRows;
        const int first_cta = first / run, parts = whole ? 1 : (last - 1) / run - first_cta + 1;
        visit(Segment{part.size(), own.keys.begin + (part.begin - first) * kStepKeys, sequence, kv_head, first_row,
                      clamped(own.queries.size() * requests.group - first_row, 0, kItemRows), own.queries.begin,
                      own.queries.size(), own.keys.end, first_cta, parts, 1, 1});
      }
      start += own.steps;
    }
  }
};

// An item's parts are merged kFanIn at a time, by whichever of those arrives last, and then their results
// likewise. The order of each sum is fixed. Two levels serve 256 CTAs.
struct MergeTree {
  static constexpr int kFanIn = 16, kLevels = 2;

  int first_cta;
  int parts, own;  // at this level
  int level = 0;

  CUTEGEN_ANYWHERE bool done() const { return parts == 1; }
  CUTEGEN_ANYWHERE int first_sibling() const { return own / kFanIn * kFanIn; }
  CUTEGEN_ANYWHERE int siblings() const { return clamped(parts - first_sibling(), 1, kFanIn); }
  CUTEGEN_ANYWHERE int cta_of(int part) const { return first_cta + (level ? part * kFanIn : part); }

  // At each level a CTA has two slots of the workspace: for the item that it starts, and the one that it continues.
  CUTEGEN_ANYWHERE int slot_of(int part) const { return (cta_of(part) * kLevels + level) * 2 + (part == 0); }

  // Of two or more siblings. Their item runs on past the first one's CTA, so no other item starts there.
  CUTEGEN_ANYWHERE int counter() const { return cta_of(first_sibling()) * kLevels + level; }

  CUTEGEN_ANYWHERE MergeTree above() const { return {first_cta, (parts + kFanIn - 1) / kFanIn, own / kFanIn, level + 1}; }
};

}  // namespace cutegen
