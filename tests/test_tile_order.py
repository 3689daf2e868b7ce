"""The shipped C++ schedulers, built for the host, give every piece of work exactly one owner."""

import ctypes

import pytest
from host import built
from hypothesis import given
from hypothesis import strategies as st

DRIVER = """
#include "cutegen/scheduler/last_wave.cuh"
template <class Order> int walk(const Order& order, int k_blocks, int* out) {
  int count = 0;
  for (int index = order.first; index < order.count(); index += order.step) {
    const cutegen::Origin origin = order.origin(index);
    const cutegen::BlockRange blocks = order.blocks(index, k_blocks);
    const int record[] = {origin.m, origin.n, blocks.begin, blocks.end};
    for (int value : record) out[count++] = value;
  }
  return count;
}
extern "C" int raster(int* out, int cta, int grid, int m, int n, int group_m, int ctas) {
  return walk(cutegen::RasterOrder<128, 176>(m, n, group_m, ctas, cta, grid), 1, out);
}
extern "C" int split(int* out, int cta, int grid, int m, int n, int k_blocks, int splits) {
  return walk(cutegen::SplitOrder<32, 64>(m, n, splits, cta, grid), k_blocks, out);
}
using Raster = cutegen::RasterOrder<128, 192>;
using LastWave = cutegen::LastWaveOrder<128, 192>;
extern "C" int last_wave(int* out, int cta, int grid, int m, int n, int ctas, int most, int cuts) {
  return walk(LastWave(Raster(m, n, 4, ctas, cta, grid), most, cuts), 23, out);
}
extern "C" int slots(int* out, int cta, int grid, int m, int n, int ctas, int most, int cuts) {
  const LastWave order(Raster(m, n, 4, ctas, cta, grid), most, cuts);
  int count = 0;
  for (int index = order.first; index < order.count(); index += order.step) {
    const cutegen::TileSplit split = order.split(index, 23);
    const cutegen::Origin origin = order.origin(index);
    const int record[] = {origin.m, origin.n, split.counter, split.first_slot + split.own};
    if (split.parts > 1) for (int value : record) out[count++] = value;
  }
  return count;
}
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    orders, buffer = built(DRIVER, tmp_path_factory.mktemp("order")), (ctypes.c_int * 40_000)()

    def of_each_cta(order, grid, *arguments):
        """Lists of (first token, first weight row, first block, end block)."""
        counts = (getattr(orders, order)(buffer, cta, grid, *arguments) for cta in range(grid))
        return [[tuple(buffer[i : i + 4]) for i in range(0, count, 4)] for count in counts]

    return of_each_cta


@given(
    st.integers(1, 6000),
    st.integers(1, 9000),
    st.integers(1, 20),
    st.integers(1, 2),
    st.integers(1, 70),
)
def test_raster_order(work, m, n, group_m, ctas, clusters):
    tiles = work("raster", clusters * ctas, m, n, group_m, ctas)
    inside = sorted(tile[:2] for own in tiles for tile in own if tile[0] < m)
    assert inside == [(row, column) for row in range(0, m, 128) for column in range(0, n, 176)]
    for first in range(0, len(tiles), ctas):  # a pair shares its weights, step for step
        assert [tile[1] for tile in tiles[first]] == [tile[1] for tile in tiles[first + ctas - 1]]


def test_a_wave_is_a_compact_patch(work):
    wave = [own[0] for own in work("raster", 132, 16384, 16384, 8, 2)]
    assert (len({tile[0] for tile in wave}), len({tile[1] for tile in wave})) == (16, 9)


@given(
    st.integers(1, 200),
    st.integers(1, 900),
    st.integers(8, 60),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 40),
)
def test_split_order(work, m, n, k_blocks, splits, clusters):
    parts = [
        part for own in work("split", clusters * splits, m, n, k_blocks, splits) for part in own
    ]
    blocks = sorted((row, column, k) for row, column, *span in parts for k in range(*span))
    tiles = [(row, column) for row in range(0, m, 32) for column in range(0, n, 64)]
    assert blocks == [(*tile, k) for tile in tiles for k in range(k_blocks)]
    assert {end - begin for *_, begin, end in parts} <= {k_blocks // splits, -(-k_blocks // splits)}


@given(
    st.tuples(st.integers(1, 2000), st.integers(1, 3000)),
    st.integers(1, 2),
    st.integers(1, 70),
    st.integers(0, 70),
    st.integers(1, 8),
)
def test_last_wave_order(work, sizes, ctas, clusters, most_split, splits):
    arguments = clusters * ctas, *sizes, ctas, most_split, splits
    m, n = sizes
    parts = [part for own in work("last_wave", *arguments) for part in own if part[0] < m]
    blocks = sorted((row, column, k) for row, column, *span in parts for k in range(*span))
    tiles = [(row, column) for row in range(0, m, 128) for column in range(0, n, 192)]
    assert blocks == [(*tile, k) for tile in tiles for k in range(23)]

    split = [part for own in work("slots", *arguments) for part in own]
    slots = [slot for *_, slot in split]
    assert len(set(slots)) == len(slots)
    assert all(0 <= slot < most_split * ctas * splits for slot in slots)
    counters = {(row, column, counter) for row, column, counter, _ in split}
    assert len(counters) == len({counter for *_, counter in counters}) == len(slots) // splits
