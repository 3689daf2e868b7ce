// Split-KV scheduler of latent attention, driven by lengths on the device. It is plain C++ over a `Warp`, so tests run
// it on the host.
//
// A request's rows are its tokens times the heads, and all of them read the same keys. They are cut into row blocks.
// The CTAs form `groups` groups of `ranks` CTAs. A work item is one request and `groups` consecutive row blocks, of
// which each group takes one. The items' steps are laid end to end and divided evenly among the ranks, as in stream-K,
// so only a CTA's first and last items can be split. All groups follow the same schedule, so they read a key at about
// the same time, and all but the first find it in L2.
//
// With no more requests than ranks, each request may have whole ranks to itself instead: equal numbers for index lists
// and for similar lengths, and in a small batch numbers in proportion to the lengths.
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
  int own_ranks;    // those that each request has to itself, or 0 to share them, or one of the following
  static constexpr int kByLength = -1, kIfSimilar = -2;

  CUTEGEN_ANYWHERE bool is_alike() const { return !queries.bounds && !keys.counts && !extra_keys.counts; }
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

  // Returns the workspace slot of the first part. The others follow it. The next item's owner is at least this item's
  // last CTA, so with two slots for each CTA no items overlap.
  CUTEGEN_ANYWHERE int first_slot() const { return 2 * owner; }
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

  // A CTA's progress. It is small, so that it can wait in shared memory while the CTA loads a split.
  struct Walk {
    unsigned rank, group;
    unsigned cost, range, end;  // the steps charged to each item, those of each CTA, and where this CTA's end
    int index;                  // the current request
    unsigned start, done;       // that request's first step, and the first step that is not yet walked
  };

  // Most dividends here are below their divisor, and a division takes a lone warp over a hundred cycles.
  CUTEGEN_ANYWHERE static unsigned quotient(unsigned dividend, unsigned divisor) {
    unsigned result = 0;
    if (dividend >= divisor) result = dividend / divisor;
    return result;
  }

  CUTEGEN_ANYWHERE static unsigned steps_for(unsigned keys) { return (keys + kStepKeys - 1) / kStepKeys; }

  // Describes a request, whose items each take `cost` more steps. An item without keys still takes one step, to write
  // its zeros.
  CUTEGEN_ANYWHERE Request request(int index, unsigned cost) const {
    const int keys = batch.keys.of(index), extra_keys = batch.extra_keys.of(index);
    const Span queries = batch.queries.of(index);
    const unsigned key_steps = steps_for(keys) + steps_for(extra_keys), item_rows = kBlockRows * batch.groups;
    const unsigned rows = queries.size() * batch.heads, items = rows ? 1 + quotient(rows - 1, item_rows) : 0;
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

  // Returns the steps that all ranks together may take if that spares them their second splits and those merges.
  CUTEGEN_ANYWHERE unsigned long long allowance(unsigned total) const {
    return total + 5ull * batch.item_cost * batch.ranks;
  }

  // The ranks that a request has to itself.
  struct Seat {
    unsigned request, part, parts;

    // Returns the seat of a rank that has no work: the second part of a request that has only one.
    CUTEGEN_ANYWHERE static Seat spare() { return {0, 1, 1}; }
  };

  // Gives each request `each` ranks. The grid may be that of a larger batch, and its last ranks are then spare.
  CUTEGEN_ANYWHERE Seat seat_by_index(unsigned cta, unsigned rank, unsigned each) const {
    const unsigned index = cta / (batch.groups * each);
    return index < unsigned(batch.size) ? Seat{index, rank - index * each, each} : Seat::spare();
  }

  // Gives the requests of a batch of at most 32 whole numbers of ranks, by their lengths. Returns no parts if a request
  // has several items, or if the rounding would cost more than a second split.
  CUTEGEN_ANYWHERE Seat seat_by_length(unsigned rank) const {
    typename Warp::PerLane counts;
    const unsigned most_items = Warp::most([&](int lane) {
      const Request own = any_request(lane, 0);
      counts[lane] = own.steps();
      return own.items;
    });
    const unsigned total = Warp::sum([&](int lane) { return counts[lane]; });
    const unsigned range = (total - 1) / (batch.ranks - batch.size + 1) + 1;
    if (most_items != 1 || 1ull * range * batch.ranks > allowance(total)) return {};
    Warp::each([&](int lane) { counts[lane] = (counts[lane] + range - 1) / range; });
    const Leading passed = leading_within<Warp>(counts, rank);
    if (passed.lanes == 32) return Seat::spare();
    const unsigned parts = Warp::most([&](int lane) { return lane == passed.lanes ? counts[lane] : 0; });
    return {unsigned(passed.lanes), rank - passed.sum, parts};
  }

  // Returns an equal number of ranks for each request, or 0 if a request has several items, or if the longest would
  // cost more than a second split.
  CUTEGEN_ANYWHERE unsigned ranks_if_similar() const {
    constexpr unsigned kRefused = 0x7fffffff;
    const int chunk = unsigned(batch.size + 31) / 32;
    typename Warp::PerLane steps;
    const unsigned longest = Warp::most([&](int lane) {
      unsigned most = steps[lane] = 0;
#pragma unroll 2
      for (int i = 0; i < chunk; ++i) {
        const Request own = any_request(lane * chunk + i, 0);
        steps[lane] += own.steps();
        most = own.items > 1 ? kRefused : own.steps() > most ? own.steps() : most;
      }
      return most;
    });
    const unsigned total = Warp::sum([&](int lane) { return steps[lane]; }), each = unsigned(batch.ranks) / batch.size;
    return 1ull * longest * batch.ranks <= allowance(total) * each ? each : 0;
  }

  // Gives a CTA its only split, or an end marker, if each request has its own ranks. That saves a second split and most
  // of the general path's instructions. Returns false if the CTA must take that path.
  CUTEGEN_ANYWHERE bool has_one_split(unsigned cta, LatentSplit& split) const {
    const int each = batch.own_ranks == batch.kIfSimilar ? ranks_if_similar() : batch.own_ranks;
    if (each == 0) return false;
    const unsigned rank = cta / batch.groups, group = cta - rank * batch.groups;
    const Seat seat = each == batch.kByLength ? seat_by_length(rank) : seat_by_index(cta, rank, each);
    if (seat.parts == 0) return false;
    const Span queries = batch.queries.of(seat.request);
    const int keys = batch.keys.of(seat.request), extra_keys = batch.extra_keys.of(seat.request);
    const int rows = queries.size() * batch.heads, first_row = group * kBlockRows;
    const unsigned steps = steps_for(keys) + steps_for(extra_keys), share = (steps + seat.parts - 1) / seat.parts;
    const unsigned least = steps > unsigned(batch.whole_steps) ? batch.least_steps : steps + 1;
    const unsigned range = share > least ? share : least, parts = steps ? (steps - 1) / range + 1 : 1;
    const int part = seat.part, first_step = part * range;
    split = {first_row,
             seat.part < parts ? clamped(rows - first_row, 0, kBlockRows) : 0,
             int(seat.request),
             queries.begin,
             queries.size(),
             keys,
             extra_keys,
             first_step,
             clamped(steps - first_step, 0, range),
             int(group * batch.ranks + rank - part),
             part,
             int(parts)};
    return rows <= kBlockRows * batch.groups;
  }

  // Finds a CTA's range. If the requests are alike, this reads no memory.
  CUTEGEN_ANYWHERE Walk begin(unsigned cta) const {
    const unsigned rank = batch.groups == 1 ? cta : cta / batch.groups, group = cta - rank * batch.groups;
    const bool alike = batch.is_alike();
    const int chunk = unsigned(batch.size + 31) / 32;  // a lane's requests are adjacent, and so share their sectors
    typename Warp::PerLane steps, items;
    unsigned cost, total, each_steps = 0;
    if (alike) {
      const Request each = request(0, 0);
      cost = cost_for(each.item_steps, batch.size * each.steps());
      each_steps = each.items * (each.item_steps + cost), total = batch.size * each_steps;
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
    if (begin >= end) return {};

    int index;       // the request that holds the step `begin`
    unsigned start;  // that request's first step
    if (alike) {
      index = begin / each_steps, start = index * each_steps;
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
    return {rank, group, cost, range, end, index, start, begin};
  }

  // Returns the CTA's next split, or one that marks the end.
  CUTEGEN_ANYWHERE LatentSplit next(Walk& walk) const {
#pragma unroll 1
    while (walk.done < walk.end && walk.index < batch.size) {
      const int index = walk.index;
      const Request own = request(index, walk.cost);
      const unsigned item = quotient(walk.done - walk.start, own.item_steps);
      const unsigned first = walk.start + item * own.item_steps, last = first + own.item_steps;
      const int first_step = walk.done - first;
      if (own.items) walk.done = last;
      if (item + 1 >= own.items) ++walk.index, walk.start = walk.done;

      const bool whole = own.item_steps - walk.cost <= unsigned(batch.whole_steps);
      const int first_row = (item * batch.groups + walk.group) * kBlockRows;
      const int later_rows = own.queries.size() * batch.heads - first_row, rows = clamped(later_rows, 0, kBlockRows);
      if (rows == 0 || (whole && first_step > 0)) continue;
      const bool ends_here = whole || last <= walk.end;
      const unsigned first_rank = first / walk.range, last_rank = whole ? first_rank : (last - 1) / walk.range;
      const int later_tokens = batch.causal ? quotient(later_rows - rows, batch.heads) : 0;
      const int key_steps = steps_for(clamped(own.keys - later_tokens, 0, own.keys)) + steps_for(own.extra_keys);
      const int end_step = clamped(ends_here ? key_steps : walk.end - first, 0, key_steps);
      return {first_row,
              rows,
              index,
              own.queries.begin,
              own.queries.size(),
              own.keys,
              own.extra_keys,
              first_step,
              end_step > first_step ? end_step - first_step : 0,
              int(walk.group * batch.ranks + first_rank),
              int(walk.rank - first_rank),
              int(last_rank - first_rank + 1)};
    }
    return {};
  }
};

}  // namespace cutegen
