// Even shares of decoding, from lengths on the device. Plain C++ over a `Warp`, so the tests run it on the host.
//
// A request's rows are its tokens, each with the query heads of one KV head. An item is a block of such
// rows, and takes one step for each stage of keys. The KV heads are dealt out to a few lines. A line is
// all its items' steps, and is cut into a run for each of its CTAs. So a CTA has whole items, and at most a
// part of one at either end. The lines are alike, so they read the heads of a page at about the same time.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

struct Requests {
  Sequences queries, keys;
  int size;
  int line_shift;             // there are 2^line_shift lines
  int line_heads, line_ctas;  // of each
  int group;                  // the query heads of a KV head
  int short_tokens;           // a request with more is the prefill kernel's
  int whole_steps;            // an item with no more than these is never cut
  int item_cost;              // steps past an item's last key, which stand for opening and closing it

  // A division would lie on the path to the first load.
  unsigned inverse = ((1u << 31) + line_ctas - 1) / line_ctas;

  // At least an even share of a line's steps.
  CUTEGEN_ANYWHERE unsigned share_of(unsigned steps) const { return 1ull * (steps + line_ctas - 1) * inverse >> 31; }

  CUTEGEN_ANYWHERE int line_of(int cta) const { return cta & ((1 << line_shift) - 1); }

  // CTAs that share an item have successive ranks.
  CUTEGEN_ANYWHERE int rank_of(int cta) const { return line_of(cta) * line_ctas + (cta >> line_shift); }
};

// A CTA's part of an item.
struct Segment {
  int steps;  // 0 says that no work is left
  int key;    // of the first step
  int sequence, kv_head;
  int first_row, rows;   // among the request's
  int q_row, tokens;     // where the request's queries start in their tensor, and their number
  int keys;              // of the request
  int before, after;     // the item's steps that other CTAs take
  int run;               // the steps of a CTA

  CUTEGEN_ANYWHERE bool is_end() const { return steps == 0; }
  CUTEGEN_ANYWHERE int end(int step_keys) const { return clamped(key + steps * step_keys, 0, keys); }
  CUTEGEN_ANYWHERE int token_of(int row, int group) const { return unsigned(first_row + row) / group; }
  CUTEGEN_ANYWHERE int head_of(int row, int token, int group) const { return (kv_head - token) * group + first_row + row; }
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
    const int length = requests.keys.bounds[sequence * requests.keys.stride];  // in flight beside the bounds
    const Span queries = requests.queries.of(sequence);
    const int keys = clamped(length, 0, requests.keys.rows), first = band.visible(keys - queries.size(), keys).begin;
    const unsigned rows = queries.size() <= requests.short_tokens ? queries.size() * requests.group : 0;
    const int row_blocks = (rows + kItemRows - 1) / kItemRows;
    const int item_steps = (keys > first ? unsigned(keys - first + kStepKeys - 1) / kStepKeys : 1) + requests.item_cost;
    return {queries, {first, keys}, row_blocks, item_steps, requests.line_heads * row_blocks * item_steps};
  }

  // Without a branch, so that several can overlap.
  CUTEGEN_ANYWHERE int steps_of(int sequence) const {
    return request(sequence < requests.size ? sequence : 0).steps * (sequence < requests.size);
  }

  // Calls `visit(segment)` for each of the CTA's.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(int cta, Visit visit) const {
    const int chunk = unsigned(requests.size + 31) / 32;  // a lane's requests are adjacent, and so share their sectors
    typename Warp::PerLane steps;
    const unsigned total = Warp::sum([&](int lane) {
      steps[lane] = chunk % 2 ? steps_of(lane * chunk) : 0;
#pragma unroll 1
      for (int i = chunk % 2; i < chunk; i += 2) steps[lane] += steps_of(lane * chunk + i) + steps_of(lane * chunk + i + 1);
      return steps[lane];
    });
    const unsigned run = requests.share_of(total);
    const int begin = (cta >> requests.line_shift) * run, end = clamped(begin + run, 0, total);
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
      for (int first = start + item * own.item_steps; first < start + own.steps && first < end; first += own.item_steps, ++item) {
        const int last = first + own.item_steps;
        const Span part{first < begin ? begin : first, whole || last < end ? last : end};
        const int head = own.row_blocks == 1 ? item : item / own.row_blocks, first_row = (item - head * own.row_blocks) * kItemRows;
        const int kv_head = (head << requests.line_shift) + requests.line_of(cta);
        visit(Segment{part.size(), own.keys.begin + (part.begin - first) * kStepKeys, sequence, kv_head, first_row,
                      clamped(own.queries.size() * requests.group - first_row, 0, kItemRows), own.queries.begin,
                      own.queries.size(), own.keys.end, part.begin - first, last - part.end, int(run)});
      }
      start += own.steps;
    }
  }
};

// An item's parts are merged kFanIn at a time, by whichever of those arrives last, and then their results
// likewise. The order of each sum is fixed.
struct MergeTree {
  static constexpr int kFanIn = 16, kMostCtas = kFanIn * kFanIn;
  static constexpr int kCounters = kMostCtas + kFanIn, kSlots = 2 * kCounters;

  unsigned first_rank;
  int parts, own;  // at this level
  int level = 0;

  CUTEGEN_ANYWHERE static MergeTree of(const Segment& segment, int rank) {
    if (segment.before + segment.after == 0) return {0, 1, 0};
    const auto ctas_for = [&](unsigned steps) { return int((steps + segment.run - 1) / segment.run); };
    const int earlier = ctas_for(segment.before);
    return {unsigned(rank - earlier), earlier + 1 + ctas_for(segment.after), earlier};
  }

  CUTEGEN_ANYWHERE bool done() const { return parts == 1; }
  CUTEGEN_ANYWHERE int first_sibling() const { return own / kFanIn * kFanIn; }
  CUTEGEN_ANYWHERE int siblings() const { return clamped(parts - first_sibling(), 1, kFanIn); }
  CUTEGEN_ANYWHERE int index_of(int part) const { return (level ? kMostCtas + first_rank / kFanIn : first_rank) + part; }

  // An item's last part may have the index of the next one's first, so first parts have slots of their own.
  CUTEGEN_ANYWHERE int slot_of(int part) const { return index_of(part) + (part == 0) * kCounters; }

  // Of two or more siblings, the first of which is no last part.
  CUTEGEN_ANYWHERE int counter() const { return index_of(first_sibling()); }

  CUTEGEN_ANYWHERE MergeTree above() const { return {first_rank, (parts + kFanIn - 1) / kFanIn, own / kFanIn, level + 1}; }
};

}  // namespace cutegen
