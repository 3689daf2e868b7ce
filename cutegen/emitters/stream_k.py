"""The data-parallel and stream-K launches of the mma.sync GEMMs, with their costs.

Under stream-K, the tiles that do not fill a last wave are divided along K among all CTAs. The
kernels' side of this is in scheduler/stream_k.cuh.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.core.arguments import Int32, Strided
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec
from cutegen.emitters.mma_costs import MmaCosts

MOST_CTAS = 512  # each CTA needs a counter
PART_WORDS = 6  # the size of struct TileSplit
ARGUMENTS = (
    Int32("least_blocks", "the fewest K blocks in a CTA's stream-K range; 0 keeps tiles whole"),
    Strided("workspace", DataType.f32, 1, "partial accumulators of split tiles", written=True),
    Strided("counters", DataType.u32, 1, "finished parts; zero between launches", written=True),
)
_MOST_PARTS = (4, 16)  # roughly how many parts a tile may have; one CTA reduces them all


class Tiles(NamedTuple):
    """A problem as one kernel tiles it. A K block is 128 columns of a tile."""

    expected: float  # the expected number of tiles
    most: int  # the largest possible number of tiles
    k_blocks: int  # per tile
    rows: float  # the mean number of tokens in a tile
    shape: tuple[int, int]  # a tile's tokens and weight rows
    block_us: float  # the arithmetic of one K block
    block_bytes: float  # the loads of one K block
    memory_bytes: float  # the whole problem's memory traffic


def launches(
    spec: Spec, tiles: Tiles, machine: Machine, costs: MmaCosts, *, stages: int, group_m: int
) -> Iterator[Choice]:
    """Yield the data-parallel launch and each useful stream-K launch, with their scores."""
    room = min(machine.room(spec.roles.resident_ctas), MOST_CTAS)
    grids = {(min(tiles.most, room), 0)}
    if not machine.batch_invariant and 4 <= tiles.k_blocks <= INT32_MAX // (2 * MOST_CTAS):
        for least in (max(ceil_div(tiles.k_blocks, parts), 2) for parts in _MOST_PARTS):
            ranges = ceil_div(tiles.most * tiles.k_blocks, least)
            grids |= {(min(ranges, room, ctas), least) for ctas in (machine.sm_count, room)}
    for ctas, least in sorted(grids):
        terms = _terms(tiles, ctas, least, stages, machine.sm_count, costs)
        start_us, *bounds = terms.values()
        launch = {"ctas": ctas, "cluster_ctas": 1, "least_blocks": least, "group_m": group_m}
        floats = 2 * ctas * math.prod(tiles.shape) if least else 0
        yield Choice(spec, launch, start_us + together(bounds, costs.overlap), terms, floats)


def _terms(
    tiles: Tiles, ctas: int, least: int, stages: int, sm_count: int, costs: MmaCosts
) -> dict[str, float]:
    waves, left = divmod(tiles.expected, ctas)
    last = max(math.ceil(left * tiles.k_blocks / ctas), least) if least else tiles.k_blocks
    busy = left * tiles.k_blocks / last  # the CTAs of the last wave
    store_us = 2 * tiles.rows * tiles.shape[1] / costs.sm_rate

    def wave_us(wave_ctas: float, blocks: int) -> float:
        if wave_ctas <= 0:
            return 0.0
        sharing = math.ceil(wave_ctas / sm_count)
        times = tiles.block_us, tiles.block_bytes / costs.sm_rate
        block_us = together(
            [*(sharing * us for us in times), costs.latency_us / stages], costs.overlap
        )
        return blocks * block_us + costs.tile_us + sharing * store_us

    reduce_us = costs.reduce_us + 2 * store_us * (tiles.k_blocks / last + 1)
    return {
        "start": costs.start_us + (reduce_us if least else 0),
        "sm": waves * wave_us(ctas, tiles.k_blocks) + wave_us(busy, last),
        "l2": tiles.expected * tiles.k_blocks * tiles.block_bytes / costs.l2_rate,
        "memory": tiles.memory_bytes / costs.memory_rate,
    }
