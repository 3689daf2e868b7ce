"""Latent attention's shipped C++ scheduler, built for the host."""

import ctypes
import itertools
from collections import Counter, defaultdict, namedtuple

import pytest
import torch
from host import as_arrays, built
from hypothesis import example, given
from hypothesis import strategies as st

import cutegen

DRIVER = """
#include "cutegen/scheduler/latent_split_kv.cuh"
using namespace cutegen;
extern "C" int walk(LatentSplit* out, int cta, const int* bounds, const int* keys, const int* extra,
                    int q_rows, int most, int extra_most, int size, int heads, int causal,
                    int groups, int ranks, int cost, int least, int whole, int own) {
  const LatentBatch batch{{bounds, 1, q_rows}, {keys, 1, most}, {extra, 1, extra_most}, size, heads,
                          causal, groups, ranks, cost, least, whole, own};
  int count = 0;
  const LatentScheduler<HostWarp, 16, 32> scheduler{batch};
  if (scheduler.has_one_split(cta, out[0])) return !out[0].is_end();
  for (auto walk = scheduler.begin(cta); !(out[count] = scheduler.next(walk)).is_end();) ++count;
  return count;
}
extern "C" int slot_of(int owner, int part) {
  LatentSplit split{};
  split.owner = owner;
  return split.first_slot() + part;
}
"""
Split = namedtuple(
    "Split", "first_row rows request q_row tokens keys extra first_step steps owner part parts"
)
Grid = namedtuple("Grid", "groups ranks cost least whole own", defaults=[0])
ROWS, STEP, MOST, WORDS = 16, 32, 100_000, len(Split._fields)
BUFFER = (ctypes.c_int * 300_000)()

grids = st.builds(
    Grid,
    groups=st.integers(1, 8),
    ranks=st.sampled_from([1, 2, 7, 33, 132]),
    cost=st.sampled_from([0, 2]),
    least=st.integers(1, 4),
    whole=st.sampled_from([0, 4, 2**31 - 1]),
    own=st.just(0),
)
lengths = st.one_of(st.integers(0, 200), st.integers(0, 9000))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return built(DRIVER, tmp_path_factory.mktemp("latent"))


def walk(host, grid, *batch):
    """Return each CTA's splits, in the order in which the workspace numbers the CTAs."""
    arguments, found = as_arrays([*batch, *grid]), []
    for group, rank in itertools.product(range(grid.groups), range(grid.ranks)):
        count = host.walk(BUFFER, rank * grid.groups + group, *arguments)
        found.append([Split(*BUFFER[i * WORDS : (i + 1) * WORDS]) for i in range(count)])
    return found


def steps_for(keys):
    return -(-max(keys, 0) // STEP)


def check(host, found, requests, heads, causal):
    """Every row block gets each of its steps once, and its parts agree on how they merge."""
    items, slots, counters = defaultdict(list), Counter(), Counter()
    for cta, splits in enumerate(found):
        assert sum(split.parts > 1 for split in splits) <= 2
        for split in splits:
            assert split.owner + split.part == cta
            items[split.request, split.first_row].append(split)
            if split.parts > 1:
                slots[host.slot_of(split.owner, split.part)] += 1
                counters[split.owner] += split.part == 0
    assert {*slots.values(), *counters.values()} <= {1}
    assert all(0 <= slot < 2 * len(found) for slot in slots)
    for request, (tokens, keys, extra) in enumerate(requests):
        for first_row in range(0, tokens * heads, ROWS):
            parts, rows = items.pop((request, first_row)), min(ROWS, tokens * heads - first_row)
            seen = keys - tokens + (first_row + rows - 1) // heads + 1 if causal else keys
            steps = [x.first_step + i for x in parts for i in range(x.steps)]
            assert steps == list(range(steps_for(seen) + steps_for(extra)))
            assert [x.part for x in parts] == list(range(len(parts)))
            shared = {(x.rows, x.tokens, x.keys, x.extra, x.parts) for x in parts}
            assert shared == {(rows, tokens, keys, extra, len(parts))}
    assert not items


@given(
    grids,
    st.lists(st.tuples(st.integers(0, 9), lengths), min_size=1, max_size=70),
    st.sampled_from([1, 3, 16, 22, 128]),
    st.booleans(),
)
@example(Grid(1, 132, 0, 2, 4), [(1, 0)] * 5, 16, True)
@example(Grid(1, 132, 2, 2, 4), [(1, 37 * i % 500) for i in range(3000)], 16, True)
def test_paged_requests(host, grid, requests, heads, causal):
    tokens, keys = map(list, zip(*requests, strict=True))
    bounds = [0, *itertools.accumulate(tokens)]
    found = walk(host, grid, bounds, keys, None, bounds[-1], MOST, 0, len(keys), heads, causal)
    check(host, found, [(*x, 0) for x in requests], heads, causal)
    assert all(x.q_row == bounds[x.request] for splits in found for x in splits)


@given(grids, st.lists(st.tuples(lengths, st.integers(-9, 900)), min_size=1, max_size=70))
def test_two_lists_with_counts_that_are_clamped(host, grid, counts):
    keys, extra = map(list, zip(*counts, strict=True))
    found = walk(host, grid, None, keys, extra, 1, 128, 512, len(keys), 40, False)
    check(host, found, [(1, min(x, 128), min(max(y, 0), 512)) for x, y in counts], 40, False)


@given(grids, st.integers(1, 400), lengths, lengths)
def test_lists_without_counts(host, grid, tokens, keys, extra):
    found = walk(host, grid, None, None, None, 1, keys, extra, tokens, 20, False)
    check(host, found, [(1, keys, extra)] * tokens, 20, False)


@given(grids, st.integers(1, 33), st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4))
def test_lists_with_ranks_of_their_own(host, grid, parts, counts):
    keys, extra = map(list, zip(*counts, strict=True))
    grid, heads = grid._replace(ranks=parts * len(keys), own=parts), ROWS * grid.groups - 3
    found = walk(host, grid, None, keys, extra, 1, MOST, MOST, len(keys), heads, False)
    check(host, found, [(1, *x) for x in counts], heads, False)
    assert all(x.request == cta % grid.ranks // parts for cta, own in enumerate(found) for x in own)


@given(grids, st.integers(0, 40), lengths)
def test_a_single_request_may_have_more_tokens_than_the_host_expected(host, grid, tokens, keys):
    grid = grid._replace(own=grid.ranks)
    found = walk(host, grid, [0, tokens], [keys], None, tokens, MOST, 0, 1, 5, False)
    check(host, found, [(tokens, keys, 0)], 5, False)


@given(grids, st.lists(st.tuples(st.integers(0, 4), lengths), min_size=1, max_size=32))
def test_requests_with_ranks_by_their_lengths(host, grid, requests):
    tokens, keys = map(list, zip(*requests, strict=True))
    grid = grid._replace(ranks=grid.ranks + len(keys), cost=10 * grid.cost, own=-1)
    bounds = [0, *itertools.accumulate(tokens)]
    found = walk(host, grid, bounds, keys, None, bounds[-1], MOST, 0, len(keys), 5, False)
    check(host, found, [(*x, 0) for x in requests], 5, False)


@given(grids, st.lists(st.tuples(st.integers(0, 4), st.integers(0, 300)), min_size=1, max_size=140))
def test_requests_with_equal_ranks_if_their_lengths_are_similar(host, grid, requests):
    tokens, keys = map(list, zip(*requests, strict=True))
    grid = grid._replace(ranks=grid.ranks + len(keys) - 1, own=-2)
    bounds = [0, *itertools.accumulate(tokens)]
    found = walk(host, grid, bounds, keys, None, bounds[-1], MOST, 0, len(keys), 5, False)
    check(host, found, [(*x, 0) for x in requests], 5, False)


def test_similar_requests_are_not_split_but_a_long_one_among_them_is(host):
    grid, keys = Grid(1, 128, 2, 2, 4, own=-2), [1040 + i // 4 for i in range(128)]
    found = walk(host, grid, None, keys, None, 1, MOST, 0, 128, 16, True)
    assert [[split.parts for split in splits] for splits in found] == [[1]] * 128
    found = walk(host, grid, None, [9000, *keys[1:]], None, 1, MOST, 0, 128, 16, True)
    assert max(split.steps for splits in found for split in splits) < 40


@pytest.mark.parametrize("heads", [5, 128])
def test_the_launch_of_any_token_count_covers_exactly_its_tokens(host, dry, heads):
    """The op chooses for a rounded-up count, and no CTA may take a token past the real one."""
    cache, names = torch.empty(4, 64, 576).bfloat16(), "item_cost least_steps whole_steps own_ranks"
    for tokens in (*range(1, 140), 300):
        q, indices = cache.new_empty(tokens, heads, 576), torch.zeros(tokens, 300).int()
        cutegen.sparse_attention(q, cache, indices, scale=1.0)
        launch = dry.launches[-1]
        grid = Grid(*(launch[name] for name in ("groups", "ranks", *names.split())))
        assert launch["ctas"] == grid.groups * grid.ranks
        scaled = -(-heads // dry[-1].rows) * ROWS  # as many row blocks, in the driver's size
        found = walk(host, grid, None, None, None, 1, 300, 0, tokens, scaled, False)
        check(host, found, [(1, 300, 0)] * tokens, scaled, False)


def test_no_cta_has_two_splits_in_a_small_batch(host):
    grid, keys = Grid(1, 66, 3, 2, 4, own=-1), [4050, 100, 8000]
    found = walk(host, grid, None, keys, None, 1, MOST, 0, 3, 16, True)
    assert max(map(len, found)) == 1
    assert max(split.steps for splits in found for split in splits) == 6


def test_a_skewed_batch_is_balanced(host):
    keys = [65536] + [100 + 61 * i for i in range(63)]
    found = walk(host, Grid(1, 128, 0, 2, 4), None, keys, None, 1, MOST, 0, 64, 16, True)
    steps = [sum(split.steps for split in splits) for splits in found]
    assert max(steps) <= sum(steps) / 128 + 5


def test_a_cta_with_many_short_requests_takes_fewer_steps(host):
    keys = [65536] + [100 + 61 * i for i in range(63)]
    found = walk(host, Grid(1, 66, 6, 2, 4), None, keys, None, 1, MOST, 0, 64, 16, True)
    costs = [sum(split.steps + 6 for split in splits) for splits in found]
    assert max(costs) <= sum(costs) / 66 + 10


@pytest.mark.parametrize("keys", [[4096] * 32, None], ids=["counts", "no counts"])
def test_equal_long_requests_are_cut_into_equal_parts(host, keys):
    found = walk(host, Grid(1, 128, 3, 2, 4), None, keys, None, 1, 4096, 0, 32, 16, False)
    assert [[split.steps for split in splits] for splits in found] == [[32]] * 128


def test_no_item_is_split_under_batch_invariance(host):
    found = walk(
        host, Grid(2, 66, 0, 2, 2**31 - 1), None, [90000, 5], None, 2, MOST, 0, 2, 16, True
    )
    assert [split.parts for splits in found for split in splits] == [1] * 4
