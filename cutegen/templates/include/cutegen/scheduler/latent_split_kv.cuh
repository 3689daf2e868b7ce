// Split-KV scheduler of latent attention, driven by lengths on the device. It is plain C++ over a `Warp`, so tests run
// it on the host.
//
// A request's rows are its tokens times the heads, and all of them read the same keys. They are cut into row blocks.
// The CTAs form `groups` groups of `ranks` CTAs. A work item is one request and `groups` consecutive row blocks, of
// which each group takes one. The items' steps are laid end to end and divided evenly among the ranks, as in stream-K,
// so only a CTA's first and last items can be split. All groups follow the same schedule, so they read a key at about
// the same time, and all but the first find it in L2.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// The number of keys that each request has in a page table or an index list. Invalid counts are clamped.
struct KeyCounts {
  const int* counts;  // null if every request has `most`
  long long stride;
  int most;

  CUTEGEN_ANYWHERE int of(int request) const { return counts ? clamped(counts[request * stride], 0, most) : most; }
};

struct LatentBatch {
  Sequences queries;
  KeyCounts keys, extra_keys;
  int size, heads;
  int causal;
  int groups, ranks;
  int item_cost;    // extra steps that model an item's prologue and epilogue, in a batch with short items
  int least_steps;  // no CTA's range is shorter
  int whole_steps;  // an item with at most this many steps is never split
};

// One CTA's part of a work item. The steps of the first list come before those of the extra list.
struct LatentSplit {
  int first_row, rows;  // among the request's rows; no rows mark the end of the work
  int request;
  int q_row, tokens;  // where the request's queries start in their tensor, and their number
  int keys, extra_keys;
  int first_step, steps;
  int owner;  // the first of the CTAs that share the item, which are numbered group * ranks + rank
  int part, parts;

  CUTEGEN_ANYWHERE bool is_end() const { return rows == 0; }

  // Returns the workspace slot of a part. A CTA can end one item and begin another, so it has two slots.
  CUTEGEN_ANYWHERE int slot_of(int index) const { return 2 * (owner + index) + (index == 0); }
};

template <class Warp, int kBlockRows, int kStepKeys>
struct LatentScheduler {
  const LatentBatch& batch;

  struct Request {
    Span queries;
    int keys, extra_keys;
    unsigned items, item_steps;

    CUTEGEN_ANYWHERE unsigned steps() const { return items * item_steps; }
  };

  CUTEGEN_ANYWHERE static unsigned steps_for(unsigned keys) { return (keys + kStepKeys - 1) / kStepKeys; }

  // Describes a request, whose items each take `cost` more steps. An item without keys still takes one step, to write
  // its zeros.
  CUTEGEN_ANYWHERE Request request(int index, unsigned cost) const {
    const int keys = batch.keys.of(index), extra_keys = batch.extra_keys.of(index);
    const Span queries = batch.queries.of(index);
    const unsigned key_steps = steps_for(keys) + steps_for(extra_keys), item_rows = kBlockRows * batch.groups;
    const unsigned items = (queries.size() * batch.heads + item_rows - 1) / item_rows;
    return {queries, keys, extra_keys, items, (key_steps ? key_steps : 1) + cost};
  }

  // Gives a request past the batch no items. It has no branch, so that the loads of several calls can overlap.
  CUTEGEN_ANYWHERE Request any_request(int index, unsigned cost) const {
    Request own = request(index < batch.size ? index : 0, cost);
    own.items *= index < batch.size;
    return own;
  }

  // Returns the cost to charge each item. If no item is shorter than a CTA's range, all CTAs start about as many, and
  // without the cost, equal items are cut into equal parts.
  CUTEGEN_ANYWHERE unsigned cost_for(unsigned shortest, unsigned total) const {
    return 1ull * (shortest + 1) * batch.ranks <= total ? batch.item_cost : 0;
  }

  // Calls `visit(split)` for each of the CTA's splits.
  template <class Visit>
  CUTEGEN_ANYWHERE void walk(unsigned cta, Visit visit) const {
    const unsigned rank = cta / batch.groups, group = cta - rank * batch.groups;
    const bool alike = !batch.queries.bounds && !batch.keys.counts && !batch.extra_keys.counts;
    const int chunk = unsigned(batch.size + 31) / 32;  // a lane's requests are adjacent, and so share their sectors
    typename Warp::PerLane steps, items;
    unsigned cost, total;
    if (alike) {
      const Request each = request(0, 0);
      cost = cost_for(each.item_steps, batch.size * each.steps());
      total = batch.size * request(0, cost).steps();
    } else {
      constexpr int kMost = 0x7fffffff;
      // Adds up a lane's requests. Warp has no minimum, so this returns kMost less the steps of their shortest item.
      const auto tally = [&](int lane) {
        int least = kMost;
        steps[lane] = items[lane] = 0;
#pragma unroll 2
        for (int i = 0; i < chunk; ++i) {
          const Request own = any_request(lane * chunk + i, 0);
          steps[lane] += own.steps(), items[lane] += own.items;
          least = own.items && int(own.item_steps) < least ? own.item_steps : least;
        }
        return kMost - least;
      };
      const unsigned shortest = kMost - Warp::most(tally);
      cost = cost_for(shortest, Warp::sum([&](int lane) { return steps[lane]; }));
      total = Warp::sum([&](int lane) { return steps[lane] += cost * items[lane]; });
    }
    const unsigned share = (total + batch.ranks - 1) / batch.ranks;
    const unsigned range = share > unsigned(batch.least_steps) ? share : batch.least_steps;
    const unsigned begin = rank * range, end = begin + range < total ? begin + range : total;
    if (begin >= end) return;

    int index;       // the request that holds the step `begin`
    unsigned start;  // that request's first step
    if (alike) {
      index = begin / request(0, cost).steps(), start = index * request(0, cost).steps();
    } else {
      Leading passed = leading_within<Warp>(steps, begin);
      index = passed.lanes * chunk, start = passed.sum;
      while (chunk > 1 && index < batch.size) {
        Warp::each([&](int lane) { steps[lane] = any_request(index + lane, cost).steps(); });
        passed = leading_within<Warp>(steps, begin - start);
        index += passed.lanes, start += passed.sum;
        if (passed.lanes < 32) break;
      }
    }

#pragma unroll 1
    for (; start < end && index < batch.size; ++index) {
      const Request own = request(index, cost);
      const bool whole = own.item_steps - cost <= unsigned(batch.whole_steps);
      unsigned item = begin > start ? (begin - start + (whole ? own.item_steps - 1 : 0)) / own.item_steps : 0;
#pragma unroll 1
      for (unsigned first = start + item * own.item_steps; first < start + own.steps() && first < end;
           first += own.item_steps, ++item) {
        const int first_row = (item * batch.groups + group) * kBlockRows;
        const int rows = clamped(own.queries.size() * batch.heads - first_row, 0, kBlockRows);
        if (rows == 0) continue;
        const unsigned last = first + own.item_steps < total ? first + own.item_steps : total;
        const unsigned first_rank = first < begin ? first / range : rank;
        const unsigned last_rank = whole || last <= end ? rank : (last - 1) / range;
        const int later_tokens = batch.causal ? (own.queries.size() * batch.heads - first_row - rows) / batch.heads : 0;
        const int key_steps = steps_for(clamped(own.keys - later_tokens, 0, own.keys)) + steps_for(own.extra_keys);
        const int first_step = first < begin ? begin - first : 0;
        const int end_step = clamped(last_rank == rank ? key_steps : end - first, 0, key_steps);
        visit(LatentSplit{first_row, rows, index, own.queries.begin, own.queries.size(), own.keys, own.extra_keys,
                          first_step, end_step > first_step ? end_step - first_step : 0,
                          int(group * batch.ranks + first_rank), int(rank - first_rank),
                          int(last_rank - first_rank + 1)});
      }
      start += own.steps();
    }
  }
};

}  // namespace cutegen
