// The indexer's scheduler, driven by key ranges on the device. It is plain C++, so tests run it on the host.
//
// A work item is a block of tokens that read the same keys. It takes one step per stage of keys, over the union of its
// tokens' ranges. The items are laid end to end and divided evenly among the CTAs, as in stream-K. A logit needs no
// reduction over keys, so an item may be cut anywhere.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// A strided int32 vector, which may be null.
struct IndexVector {
  const int* data;
  long long stride;

  CUTEGEN_ANYWHERE int operator[](int index) const { return data[index * stride]; }
};

struct KeySpan {
  int begin, length;
};

// The keys that each token sees. Whatever the vectors hold, every span lies within the keys.
struct TokenKeys {
  IndexVector starts, ends, cu_seqlens;
  int requests;   // the entries of cu_seqlens, less one
  int key_count;  // the contiguous keys, or the slots that a row of the page table reaches
  int max_keys;   // a longer span is cut to this length

  CUTEGEN_ANYWHERE KeySpan span(int token) const {
    const int begin = starts.data ? clamped(starts[token], 0, key_count) : 0;
    return {begin, clamped(clamped(ends[token], begin, key_count) - begin, 0, max_keys)};
  }

  // A token outside cu_seqlens is padding, and sees no keys.
  CUTEGEN_ANYWHERE bool has_request(int token) const {
    return !cu_seqlens.data || (cu_seqlens[0] <= token && token < cu_seqlens[requests]);
  }

  // Returns the token's row of the page table, by binary search.
  CUTEGEN_ANYWHERE int request_of(int token) const {
    if (!cu_seqlens.data) return token;
    int low = 0;
    for (int high = requests; high - low > 1;) {
      const int middle = (low + high) / 2;
      (cu_seqlens[middle] <= token ? low : high) = middle;
    }
    return low;
  }
};

// A work item, or one CTA's part of it.
struct IndexWork {
  int token, tokens;
  int key, steps;  // `key` is a multiple of the keys per step; 0 steps mark the end of the work
  int request;
  int key_end;  // no token of the item sees this key or a later one
};

// Items are numbered by their place in the launch. With cu_seqlens every token has a place, but only the tokens that
// begin a block of their request have an item.
template <int kItemTokens, int kStepKeys>
struct IndexScheduler {
  static constexpr int kItemCost = 1;  // in steps: loading an item's queries and weights

  TokenKeys keys;
  int first_token, tokens;  // the launch's tokens
  int skip_keys;            // a token with at most this many keys needs no logits
  bool paged;

  CUTEGEN_ANYWHERE int places() const { return paged ? tokens : (tokens + kItemTokens - 1) / kItemTokens; }

  CUTEGEN_ANYWHERE IndexWork item(int place) const {
    const int token = first_token + (paged ? place : place * kItemTokens);
    int request = token, count = paged ? 1 : clamped(first_token + tokens - token, 1, kItemTokens);
    if (kItemTokens > 1 && keys.cu_seqlens.data) {
      if (!keys.has_request(token)) return {};
      request = keys.request_of(token);
      if ((token - clamped(keys.cu_seqlens[request], first_token, token)) % kItemTokens) return {};
      count = clamped(clamped(keys.cu_seqlens[request + 1], token, first_token + tokens) - token, 1, kItemTokens);
    }
    int begin = keys.key_count, end = 0;
    for (int i = 0; i < kItemTokens; ++i) {  // a fixed count lets all the loads start at once
      const KeySpan span = keys.span(token + (i < count ? i : 0));
      if (span.length > skip_keys && span.begin < begin) begin = span.begin;
      if (span.length > skip_keys && span.begin + span.length > end) end = span.begin + span.length;
    }
    const int key = begin / kStepKeys * kStepKeys;
    return {token, count, key, end ? (end - key + kStepKeys - 1) / kStepKeys : 0, request, end};
  }

  CUTEGEN_ANYWHERE static int cost_of(const IndexWork& item) { return item.steps ? item.steps + kItemCost : 0; }

  CUTEGEN_ANYWHERE int cost_between(int first_place, int last_place) const {
    int cost = 0;
    for (int place = first_place; place < last_place; ++place) cost += cost_of(item(place));
    return cost;
  }

  // One CTA's range of the total cost, and how far it has come.
  struct Walk {
    int begin, end;
    int place = 0, cost_before = 0;  // any place at or before the range, with the cost of all earlier ones
  };

  CUTEGEN_ANYWHERE static Walk share(int total_cost, int cta, int ctas) {
    const int each = unsigned(total_cost + ctas - 1) / unsigned(ctas), begin = cta * each;
    return begin < total_cost ? Walk{begin, clamped(begin + each, 0, total_cost)} : Walk{0, 0};
  }

  // Returns the CTA's part of its next item.
  CUTEGEN_ANYWHERE IndexWork next(Walk& walk) const {
    while (walk.cost_before < walk.end && walk.place < places()) {
      IndexWork work = item(walk.place);
      const int first = clamped(walk.begin - walk.cost_before - kItemCost, 0, work.steps);
      const int last = clamped(walk.end - walk.cost_before - kItemCost, 0, work.steps);
      walk.cost_before += cost_of(work);
      walk.place += paged && work.tokens ? work.tokens : 1;
      work.key += first * kStepKeys, work.steps = last - first;
      if (work.steps) return work;
    }
    return {};
  }
};

}  // namespace cutegen
