"""The launches of the mma.sync GEMMs and their costs, with whole tiles or with stripes.cuh."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.archs.mma import MmaCosts
from cutegen.core.arguments import Int32, Strided
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec

MOST_CTAS = 512  # each needs a counter
PART_WORDS = 6  # struct Part
ARGUMENTS = (
    Int32("least_blocks", "see Stripes"),
    Strided("workspace", DataType.f32, 1, "see StripeSum", written=True),
    Strided("counters", DataType.u32, 1, "zero between launches", written=True),
)
_MOST_PARTS = (4, 16)  # of a tile, roughly; one CTA adds them all up


class Tiles(NamedTuple):
    """A problem as one kernel cuts it. A block is 128 columns of a tile."""

    expected: float
    most: int
    blocks: int  # of each
    rows: float  # in use, of each
    shape: tuple[int, int]  # tokens and weight rows
    block_us: float  # of arithmetic
    block_bytes: float
    memory_bytes: float  # of the whole problem


def launches(
    spec: Spec,
    tiles: Tiles,
    ring: tuple[int, int],
    machine: Machine,
    costs: MmaCosts,
    **others: int,
) -> Iterator[Choice]:
    """`ring` is a CTA's stages and the CTAs that share an SM. `others` join each launch."""
    stages, resident_ctas = ring
    room = min(machine.room(resident_ctas), MOST_CTAS)
    grids = {(min(tiles.most, room), 0)}
    if not machine.batch_invariant and 4 <= tiles.blocks <= INT32_MAX // (2 * MOST_CTAS):
        for least in (max(ceil_div(tiles.blocks, parts), 2) for parts in _MOST_PARTS):
            stripes = ceil_div(tiles.most * tiles.blocks, least)
            grids |= {(min(stripes, room, ctas), least) for ctas in (machine.sm_count, room)}
    for ctas, least in sorted(grids):
        terms = _terms(tiles, ctas, least, stages, machine.sm_count, costs)
        start_us, *bounds = terms.values()
        launch = {"ctas": ctas, "cluster_ctas": 1, "least_blocks": least, **others}
        floats = 2 * ctas * math.prod(tiles.shape) if least else 0
        yield Choice(spec, launch, start_us + together(bounds, costs.overlap), terms, floats)


def _terms(
    tiles: Tiles, ctas: int, least: int, stages: int, sm_count: int, costs: MmaCosts
) -> dict[str, float]:
    waves, left = divmod(tiles.expected, ctas)
    last = max(math.ceil(left * tiles.blocks / ctas), least) if least else tiles.blocks
    busy = left * tiles.blocks / last  # the CTAs of the last wave
    store_us = 2 * tiles.rows * tiles.shape[1] / costs.sm_rate

    def wave_us(wave_ctas: float, blocks: int) -> float:
        sharing = math.ceil(wave_ctas / sm_count)
        times = tiles.block_us, tiles.block_bytes / costs.sm_rate
        block_us = together(
            [*(sharing * us for us in times), costs.latency_us / stages], costs.overlap
        )
        return (blocks * block_us + costs.tile_us + sharing * store_us) * (wave_ctas > 0)

    reduce_us = costs.reduce_us + 2 * store_us * (tiles.blocks / last + 1)
    return {
        "start": costs.start_us + reduce_us * (least > 0),
        "sm": waves * wave_us(ctas, tiles.blocks) + wave_us(busy, last),
        "l2": tiles.expected * tiles.blocks * tiles.block_bytes / costs.l2_rate,
        "memory": tiles.memory_bytes / costs.memory_rate,
    }
