"""Attention's shipped C++ scheduler and key ranges, built for the host."""

import ctypes
import itertools

import heads
import pytest
import torch
from host import as_arrays, built
from hypothesis import given
from hypothesis import strategies as st

DRIVER = """
#include "cutegen/scheduler/prefill_order.cuh"
using namespace cutegen;
extern "C" int walk(int* out, int first, int step, const int* q, const int* k, int q_rows,
                    int k_rows, int size, int kv_heads, int packs, int tokens, int section_keys,
                    int short_tokens) {
  const Batch batch{{q, 1, q_rows}, {k, 1, k_rows, short_tokens > 0}, size, kv_heads, packs, tokens,
                    section_keys, short_tokens};
  LongestFirst<HostWarp> order{};
  for (int count = 0;; first += step) {
    const TilePlace place = order.locate(batch, first);
    if (place.sequence < 0) return count;
    out[count++] = place.sequence, out[count++] = place.pack, out[count++] = place.level;
  }
}
extern "C" void tokens_at(int* out, int level, int tokens, int tile_tokens) {
  const Span span = Batch{{}, {}, 1, 1, 1, tile_tokens, 1}.tokens_at(level, tokens);
  out[0] = span.begin, out[1] = span.end;
}
extern "C" void trimmed(int* out, const int* bounds, int rows, int used, int leftpad) {
  const Span span = TrimmedSequences{{bounds, 1, rows}, {&used, 0}, {&leftpad, 0}}.of(0);
  out[0] = span.begin, out[1] = span.end;
}
extern "C" void ranges(int* out, int right, int left, int chunk, int begin, int end, int keys,
                       int box, int origin) {
  const MaskBounds<true> bounds{right, left, chunk};
  const KeyBlocks blocks = KeyBlocks::of<16>(bounds, {begin, end}, keys, box, false, origin);
  *out++ = blocks.first_key, *out++ = blocks.count;
  *out++ = blocks.clear.begin, *out++ = blocks.clear.end;
  for (int position = begin; position < end; ++position) {
    *out++ = bounds.visible(position, keys).begin, *out++ = bounds.visible(position, keys).end;
  }
}
"""
BUFFER = (ctypes.c_int * 300_000)()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return built(DRIVER, tmp_path_factory.mktemp("order"))


def tiles(host, *arguments, first=0, step=1):
    """A list of (sequence, pack, level)."""
    count = host.walk(BUFFER, first, step, *as_arrays(arguments))
    return [tuple(BUFFER[i : i + 3]) for i in range(0, count, 3)]


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 900)), min_size=1, max_size=80),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(18, 128),
    st.integers(1, 50_000),
    st.integers(1, 9),
    st.sampled_from([0, 16]),
)
def test_every_tile_has_one_owner(
    host, lengths, kv_heads, packs, tokens, section_keys, ctas, short
):
    """With short requests the cache is paged, and the bounds of the keys pass for lengths."""
    q, k = ([0, *itertools.accumulate(each)] for each in zip(*lengths, strict=True))
    batch = q, k, q[-1], k[-1], len(lengths), kv_heads, packs, tokens, section_keys, short
    found = [tile for cta in range(ctas) for tile in tiles(host, *batch, first=cta, step=ctas)]
    assert sorted(found) == [
        (sequence, pack, level)
        for sequence, (queries, _) in enumerate(lengths)
        for pack in range(kv_heads * packs)
        for level in range(-(-queries // tokens) * (queries > short))
    ]


@given(st.integers(1, 2000), st.integers(1, 192))
def test_a_sequences_tiles_hold_each_token_once(host, tokens, tile_tokens):
    held = []
    for level in range(-(-tokens // tile_tokens)):
        host.tokens_at(BUFFER, level, tokens, tile_tokens)
        assert 0 < BUFFER[1] - BUFFER[0] <= tile_tokens
        held += range(*BUFFER[:2])
    assert held == list(range(tokens))


def test_a_section_fits_l2_and_runs_longest_first(host):
    order = tiles(host, None, None, 1024, 1024, 16, 8, 1, 128, 32768, 0)
    for start in range(0, 1024, 256):
        sequences, packs, levels = zip(*order[start : start + 256], strict=True)
        assert (len(set(sequences)), len(set(packs))) == (16, 2)
        assert list(levels) == sorted(levels, reverse=True)


@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(0, 500), min_size=2, max_size=50))
def test_nonsense_bounds_give_tiles_inside_the_tensor(host, bounds):
    for sequence, pack, level in tiles(
        host, bounds, bounds[::-1], 400, 400, len(bounds) - 1, 2, 1, 64, 300, 0
    ):
        assert pack < 2
        assert max(bounds[sequence], 0) + 64 * level < min(bounds[sequence + 1], 400)


@given(
    st.integers(1, 150),
    st.integers(0, 150),
    st.tuples(st.integers(-1, 90), st.integers(-1, 90)),
    st.integers(0, 70),
    st.sampled_from([1, 4, 16]),
    st.just(0) | st.integers(0, 40),
)
def test_a_tile_visits_the_blocks_that_it_sees_and_masks_those_that_it_must(
    host, queries, keys, window, chunk, box, leftpad
):
    expected = heads.visible(queries, keys, window=window, chunk=chunk, device="cpu")
    left, right = (
        whole if side < 0 else side for side, whole in zip(window, (keys, queries), strict=True)
    )
    for token in range(0, queries, 24):
        rows, position = expected[token : token + 24], token + keys - queries
        host.ranges(BUFFER, right, left, chunk, position, position + len(rows), keys, box, leftpad)
        first, count, *clear = BUFFER[:4]
        spans, key = torch.tensor(BUFFER[4 : 4 + 2 * len(rows)]).view(-1, 2), torch.arange(keys)
        assert torch.equal((key >= spans[:, :1]) & (key < spans[:, 1:]), rows)
        seen = rows.any(0).nonzero().flatten().tolist()
        start = (leftpad + seen[0]) // box * box - leftpad if seen else keys
        assert (first, count) == (start, (seen[-1] - start) // 16 + 1 if seen else 1)
        blocks = (key - first) // 16
        whole = [rows[:, blocks == i].sum() == 16 * len(rows) for i in range(count)]
        assert whole == [i in range(*clear) for i in range(count)]


@given(*[st.integers(-(2**31), 2**31 - 1) | st.integers(0, 500)] * 4)
def test_trimming_keeps_a_sequence_inside_its_rows(host, begin, end, used, leftpad):
    host.trimmed(BUFFER, *as_arrays([[begin, end]]), 400, used, leftpad)
    rows = range(400)[max(begin, 0) : max(end, 0)]
    assert 0 <= BUFFER[0] <= BUFFER[1] <= 400
    assert range(*BUFFER[:2]) == rows[max(leftpad, 0) : max(used, 0)]
