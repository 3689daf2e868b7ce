"""The shipped C++ stream-K scheduler, built for the host."""

import ctypes
from collections import defaultdict

import pytest
from host import built
from hypothesis import given
from hypothesis import strategies as st

DRIVER = """
#include <initializer_list>
#include "cutegen/scheduler/stream_k.cuh"
extern "C" int walk(int* out, int cta, int tiles, int blocks, int least, int ctas) {
  int count = 0;
  cutegen::StreamK{tiles, blocks, least, ctas}.walk(cta, [&](int tile, cutegen::TileSplit p) {
    for (int word : {tile, p.own, p.parts, p.blocks.begin, p.blocks.end, p.counter, p.first_slot}) {
      out[count++] = word;
    }
  });
  return count;
}
"""
BUFFER = (ctypes.c_int * 10_000)()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return built(DRIVER, tmp_path_factory.mktemp("stripes"))


@given(
    st.integers(0, 1200),
    st.integers(1, 130) | st.just(2**21 - 1),
    st.integers(0, 9),
    st.integers(1, 512),
)
def test_every_block_has_one_owner_and_every_part_its_own_slot(host, tiles, blocks, least, ctas):
    parts, loads = defaultdict(list), []
    for cta in range(ctas):
        count = host.walk(BUFFER, cta, tiles, blocks, least, ctas)
        own = [BUFFER[i : i + 7] for i in range(0, count, 7)]
        loads.append(sum(part[4] - part[3] for part in own))
        for tile, *part in own:
            parts[tile].append(part)
    assert sorted(parts) == list(range(tiles))

    counters, slots = [], []
    for found in parts.values():
        owns, counts, begins, ends, counter, first_slot = zip(*sorted(found), strict=True)
        assert owns == tuple(range(len(found)))
        assert set(counts) == {len(found)}
        assert (*begins, blocks) == (0, *ends)
        assert all(begin < end for begin, end in zip(begins, ends, strict=True))
        if len(found) > 1:
            assert least
            assert len(set(counter)) == len(set(first_slot)) == 1
            counters.append(counter[0])
            slots += [first_slot[0] + own for own in owns]
    for used, most in ((counters, ctas), (slots, 2 * ctas)):
        assert len(set(used)) == len(used)
        assert set(used) <= set(range(most))
    if least:
        assert max(loads) <= -(-tiles * blocks // ctas) + least
