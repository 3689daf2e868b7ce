"""Decoding's shipped C++ scheduler and merge tree, built for the host."""

import ctypes
import itertools
import math
from collections import defaultdict, namedtuple

import pytest
from host import as_arrays, built
from hypothesis import example, given
from hypothesis import strategies as st

from cutegen.emitters.attention.decode import DecodeSpec

DRIVER = """
#include "cutegen/scheduler/split_kv.cuh"
#include "cutegen/scheduler/key_ranges.cuh"
using namespace cutegen;
extern "C" int walk(Split* out, int cta, int ctas, const int* q, const int* k, int q_rows,
                    int k_rows, int size, int shift, int group_heads, int group, int short_tokens,
                    int whole, int left, int cost) {
  const Requests requests{{q, 1, q_rows}, {k, 1, k_rows, true}, size, shift, group_heads,
                          ctas >> shift, group, short_tokens, whole, cost};
  int count = 0;
  SplitKvScheduler<HostWarp, 64, 64, MaskBounds<true>>{requests, {0, left, 0}}.walk(
      cta, [&](Split split) { out[count++] = split; });
  return count;
}
// For each level that a part could reach: its slot, its counter, and its siblings' slots.
extern "C" int climb(int* out, int cta, int before, int after, int run) {
  int count = 0;
  for (auto at = MergeTree::of({1, 0, 0, 0, 0, 0, 0, 0, 0, before, after, run}, cta);
       !at.done(); at = at.above()) {
    int* level = out + 20 * count++;
    *level++ = at.slot_of(at.own), *level++ = at.counter(), *level++ = at.siblings();
    for (int i = 0; i < at.siblings(); ++i) *level++ = at.slot_of(at.first_sibling() + i);
  }
  return count;
}
"""
Segment = namedtuple(
    "Segment", "steps key sequence kv_head first_row rows q_row tokens keys before after run"
)
WORDS, BUFFER, FAR = 12, (ctypes.c_int * 300_000)(), 1 << 20


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return built(DRIVER, tmp_path_factory.mktemp("decode"))


def runs(host, ctas, bounds, keys, kv_heads=1, group=1, short=40, whole=2, left=FAR, cost=0):
    """Each CTA's segments, by rank."""
    shift = math.gcd(ctas, kv_heads, 16).bit_length() - 1
    sizes = max(bounds[-1], 0), FAR, len(keys), shift, kv_heads >> shift, group, short, whole, left
    arguments, found = as_arrays([bounds, keys, *sizes, cost]), []
    for cta in sorted(range(ctas), key=lambda cta: cta % (1 << shift)):
        count = host.walk(BUFFER, cta, ctas, *arguments)
        found.append([Segment(*BUFFER[i * WORDS : (i + 1) * WORDS]) for i in range(count)])
    return found


def items_of(found):
    items = defaultdict(list)
    for cta, run in enumerate(found):
        for segment in run:
            items[segment.sequence, segment.kv_head, segment.first_row].append((cta, segment))
    return items


REQUESTS = st.lists(
    st.tuples(st.integers(0, 50), st.integers(0, 300) | st.integers(0, 40_000)),
    min_size=1,
    max_size=100,
)


@given(
    REQUESTS,
    st.integers(1, 256),
    st.integers(1, 4),
    st.integers(1, 7),
    st.sampled_from([1, 2, FAR]),
    st.sampled_from([0, 100, FAR]),
    st.sampled_from([0, 2]),
)
def test_every_step_has_one_owner(host, requests, ctas, kv_heads, group, whole, left, cost):
    new, keys = map(list, zip(*requests, strict=True))
    bounds = [0, *itertools.accumulate(new)]
    items = items_of(runs(host, ctas, bounds, keys, kv_heads, group, 40, whole, left, cost))
    assert sorted(items) == [
        (sequence, head, row)
        for sequence, tokens in enumerate(new)
        for head in range(kv_heads)
        for row in range(0, tokens * group * (tokens <= 40), 64)
    ]
    for (sequence, _, row), parts in items.items():
        tokens, length = requests[sequence]
        first = max(length - tokens - left, 0)
        steps = [s.key + 64 * step for _, s in parts for step in range(s.steps)]
        assert steps == list(range(first, max(length, first + 1) + 64 * cost, 64))
        assert len(parts) == 1 or len(steps) > whole + cost
        rows = min(tokens * group - row, 64)
        for _, segment in parts:
            assert segment[5:9] == (rows, bounds[sequence], tokens, length)
            assert segment.before + segment.steps + segment.after == len(steps)


def test_thousands_of_requests_have_their_owners(host):
    keys = [i * 37 % 100 for i in range(3000)]
    found = itertools.chain(*runs(host, 128, list(range(3001)), keys))
    assert [(s.sequence, s.keys) for s in found] == list(enumerate(keys))


@pytest.mark.parametrize("ctas", [1, 3, 7, 112, 255])
def test_many_millions_of_steps_all_have_owners(host, ctas):
    found = runs(host, ctas, list(range(0, 40_001, 40)), [FAR] * 1000, group=2)
    assert sum(segment.steps for run in found for segment in run) == 2000 * FAR // 64


def test_one_long_request_among_short_ones_is_shared_evenly(host):
    keys = [65536] + [100 + 61 * i for i in range(63)]
    steps = [sum(s.steps for s in run) for run in runs(host, 128, list(range(65)), keys, 8)]
    assert max(steps) <= sum(steps) / 128 + 2


@given(st.lists(st.integers(0, 40_000), min_size=1, max_size=9), st.integers(1, 256))
@example([64 * 33, 64 * 33], 66)
@example([64 * 33, 64 * 99], 66)
@example([64 * 256], 256)
def test_merges_share_no_slot_and_no_counter(host, keys, ctas):
    slots, counters = [], []
    for parts in items_of(runs(host, ctas, list(range(len(keys) + 1)), keys)).values():
        arrivals = defaultdict(set)
        for cta, segment in parts:
            levels = host.climb(BUFFER, cta, *segment[-3:])
            assert levels == (len(parts) > 1) + (len(parts) > 16)
            for level in range(levels):
                own, counter, count, *siblings = BUFFER[20 * level : 20 * level + 19]
                arrivals[counter, tuple(siblings[:count])].add(own)
        for (counter, siblings), arrived in arrivals.items():
            assert arrived == set(siblings)
            slots += siblings
            counters += [counter] * (len(siblings) > 1)
    for used, most in ((slots, DecodeSpec.slots), (counters, DecodeSpec.counter_words)):
        assert len(set(used)) == len(used)
        assert all(0 <= index < most for index in used)


@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(0, 500), min_size=1, max_size=50))
def test_nonsense_gives_segments_inside_the_tensors(host, values):
    for segment in itertools.chain(*runs(host, 7, [*values, 400], values[::-1], short=400)):
        assert 0 <= segment.q_row <= segment.q_row + segment.tokens <= 400
        assert 0 < segment.rows <= segment.tokens - segment.first_row
        assert 0 <= segment.key <= segment.keys <= FAR
