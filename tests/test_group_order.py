"""The grouped GEMM's shipped C++ scheduler, built for the host."""

import ctypes
import itertools

import pytest
from host import as_arrays, built
from hypothesis import given
from hypothesis import strategies as st

DRIVER = """
#include "cutegen/scheduler/group_order.cuh"
using namespace cutegen;
template <class Groups>
int list(int* out, const Groups& groups, int first, int step, int n, int ctas) {
  GroupOrder<HostWarp, kTileM, 256, Groups> order{groups, n, 2 + ctas, ctas};
  for (int count = 0;; first += step) {
    const PlacedTile tile = order.locate(first);
    if (tile.is_end()) return count;
    for (int word : {tile.group, tile.row, tile.rows, tile.column}) out[count++] = word;
    out[count++] = tile.sharers;
  }
}
extern "C" int walk(int* out, int first, int step, int layout, const int* counts, int rows,
                    int groups, int n, int ctas) {
  if (layout == 2) return list(out, IndexedGroups{counts, 1, rows, groups}, first, step, n, ctas);
  const CountedGroups counted{{counts, 1, rows, layout == 1}, groups};
  if (layout == 3) return list(out, PrefixSumGroups{counted}, first, step, n, ctas);
  return list(out, counted, first, step, n, ctas);
}
"""
LAYOUTS = OFFSETS, MASKED, INDICES, PREFIX_SUMS = range(4)
BUFFER = (ctypes.c_int * 400_000)()


@pytest.fixture(scope="module", params=[128, 64, 32])
def host(request, tmp_path_factory):
    head = f"#include <initializer_list>\nconstexpr int kTileM = {request.param};\n"
    library = built(head + DRIVER, tmp_path_factory.mktemp("groups"))
    library.tile_m = request.param
    return library


def walk(host, cta, ctas, *arguments):
    """A list of (group, row, rows, column, sharers)."""
    count = host.walk(BUFFER, cta, ctas, *as_arrays(arguments))
    return [tuple(BUFFER[i : i + 5]) for i in range(0, count, 5)]


def tiles(host, *arguments, ctas=1, cluster=1):
    found = [tile[:4] for cta in range(ctas) for tile in walk(host, cta, ctas, *arguments, cluster)]
    # Tiles lower than a block of the contiguous layout may be all padding, and are skipped.
    return [tile for tile in found if tile[2] or host.tile_m == 128]


@given(
    st.lists(st.integers(0, 3) | st.integers(0, 600) | st.just(5000), min_size=1, max_size=70),
    st.sampled_from(LAYOUTS),
    st.integers(1, 600),
    st.integers(1, 9),
    st.integers(1, 2),
)
def test_every_row_has_one_owner_and_padding_none(host, counts, layout, n, ctas, cluster):
    n += -n % (256 * cluster) // 256 * 256
    room = [count + -count % 128 * (layout in (INDICES, PREFIX_SUMS)) for count in counts]
    starts = [0] * len(counts) if layout == MASKED else [0, *itertools.accumulate(room)]
    indices = [g if i < count else -1 for g, count in enumerate(counts) for i in range(room[g])]
    ends = [start + count for start, count in zip(starts, counts, strict=False)]
    given = [starts, counts, indices, ends][layout]
    found = tiles(
        host, layout, given, sum(room), len(counts), n, ctas=ctas * cluster, cluster=cluster
    )
    assert all(0 < rows <= host.tile_m for _, _, rows, _ in found)
    reached = {(g, column): starts[g] for g in range(len(counts)) for column in range(0, n, 256)}
    for group, row, rows, column in sorted(found):
        assert reached[group, column] == row
        reached[group, column] += rows
    assert all(end == starts[group] + counts[group] for (group, _), end in reached.items())


@given(
    st.lists(st.integers(-1, 9) | st.integers(0, 1200), min_size=2, max_size=40),
    st.sampled_from(LAYOUTS),
    st.sampled_from([257, 512, 1000]),
)
def test_a_pair_agrees_on_sharing_whatever_the_counts(host, values, layout, n):
    groups, rows = len(values) - 1, 100 * len(values)
    counts = [value for value in values for _ in range(100 if layout == INDICES else 1)]
    pair = (walk(host, rank, 2, layout, counts, rows, groups, n, 2) for rank in range(2))
    for (group, _, _, column, sharers), other in zip(*pair, strict=True):
        assert (group, sharers) == (other[0], other[4])
        assert other[3] == column + 256 * (sharers == 1) < n


def test_only_an_odd_last_row_of_tiles_shares_nothing(host):
    found = walk(host, 0, 1, MASKED, [3 * host.tile_m], 999, 1, 512, 2)
    assert [(row // host.tile_m, column, sharers) for _, row, _, column, sharers in found] == [
        (0, 0, 2), (1, 0, 2), (0, 256, 2), (1, 256, 2), (2, 0, 1), (2, 256, 1),
    ]  # fmt: skip


def test_a_group_of_two_tiles_is_halved(host):
    full = host.tile_m
    for heights in ([full // 2 + 16, full // 2 + 4], [full, full, 12]):
        rows = sum(heights)
        assert [tile[2] for tile in tiles(host, MASKED, [rows], 999, 1, 256)] == heights


@given(
    st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 9), min_size=2, max_size=50),
    st.sampled_from(LAYOUTS),
)
def test_nonsense_gives_tiles_inside_the_tensors(host, values, layout):
    groups, rows = len(values) - 1, 100 * len(values)
    counts = [value for value in values for _ in range(100 if layout == INDICES else 1)]
    for group, row, height, _ in tiles(host, layout, counts, rows, groups, 256):
        assert 0 <= group < groups
        assert 0 <= row < row + height <= rows
