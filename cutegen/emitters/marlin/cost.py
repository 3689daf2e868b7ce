"""Every way to launch a Marlin kernel on a problem, with the time that it should take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs.marlin import MarlinCosts
from cutegen.archs.mma import MmaCosts
from cutegen.core.choice import Choice, Machine, together
from cutegen.emitters import stream_k
from cutegen.emitters.cluster_reduce import SPLITS, usable_sms
from cutegen.emitters.marlin.packing import BLOCK, SLAB, Packing
from cutegen.emitters.marlin.problem import MarlinProblem
from cutegen.emitters.marlin.spec import MarlinSpec

_BAND = 8  # blocks of rows that sweep the channels together, and so share weights in L2


def launches(
    spec: MarlinSpec, problem: MarlinProblem, machine: Machine, costs: MarlinCosts | MmaCosts
) -> Iterator[Choice]:
    if isinstance(costs, MmaCosts):
        yield from _striped(spec, problem, machine, costs)
    elif spec.tile_m >= problem.block_rows:
        for grid in _grids(spec, problem, machine):
            yield _scored(spec, problem, grid, machine, costs)


def _striped(
    spec: MarlinSpec, problem: MarlinProblem, machine: Machine, costs: MmaCosts
) -> Iterator[Choice]:
    (blocks, most), packing = problem.blocks(spec.tile_m), problem.packing
    blocks, columns = max(blocks, 1), ceil_div(problem.n, spec.tile_n)
    rows, k_blocks = min(problem.rows / blocks, spec.tile_m), ceil_div(problem.k, BLOCK)
    width, slabs = next(width for width in spec.widths if width >= rows), spec.tile_n // SLAB
    multiply_us = 2 * BLOCK * spec.tile_n * width / costs.multiply_rate
    unpack_us = slabs * costs.unpack_us * _unpacking(packing)
    tiles = stream_k.Tiles(
        blocks * columns, max(most, 1) * columns, k_blocks, rows, (spec.tile_m, spec.tile_n),
        block_us=together((multiply_us, unpack_us), costs.overlap),
        block_bytes=slabs * packing.block_bytes + 2 * BLOCK * rows,
        memory_bytes=problem.active_experts * _weight_bytes(problem) + 2 * problem.rows * problem.n,
    )  # fmt: skip
    band = 1 if _single_use(problem, blocks) else _BAND
    return stream_k.launches(
        spec, tiles, (spec.stages, spec.resident_ctas), machine, costs, band=band
    )


def _weight_bytes(problem: MarlinProblem) -> int:
    """Of one expert."""
    return ceil_div(problem.n, SLAB) * ceil_div(problem.k, BLOCK) * problem.packing.block_bytes


def _single_use(problem: MarlinProblem, blocks: float) -> bool:
    """Whether few experts have a second block of rows to read their weights again."""
    return blocks < 1.1 * problem.active_experts


def _unpacking(packing: Packing) -> float:
    """A format's work in dequantising, against int4's."""
    return (1 if packing.bits == 4 else 1.5) * (2 if packing.lookup else 1)


class _Grid(NamedTuple):
    ctas: int
    splits: int
    tile_rows: int


def _grids(spec: MarlinSpec, problem: MarlinProblem, machine: Machine) -> Iterator[_Grid]:
    """A cluster takes one tile; a lone CTA walks through many."""
    heights = [spec.tile_m]
    if spec.slabs > 1 and problem.use.routing == "dense":  # the least for each count of blocks
        counts = {ceil_div(problem.rows, height): height for height in spec.widths[:-5:-1]}
        heights = list(counts.values())
    room, waves = machine.room(spec.resident_ctas), 1 if machine.shared else 8
    for height in heights:
        most_tiles = max(problem.blocks(height)[1], 1) * ceil_div(problem.n, spec.tile_n)
        yield _Grid(min(most_tiles, room), 1, height)
        if spec.slabs > 1 or machine.batch_invariant:
            continue
        for splits in filter(machine.runs_cluster, SPLITS[1:]):
            if splits <= ceil_div(problem.k, BLOCK) and most_tiles * splits <= room * waves:
                yield _Grid(most_tiles * splits, splits, height)


def _scored(
    spec: MarlinSpec, problem: MarlinProblem, grid: _Grid, machine: Machine, costs: MarlinCosts
) -> Choice:
    ctas, splits, tile_rows = grid
    blocks, columns = max(problem.blocks(tile_rows)[0], 1), ceil_div(problem.n, spec.tile_n)
    parts, k_blocks = blocks * columns * splits, ceil_div(problem.k, BLOCK)
    rows = min(problem.rows / blocks, spec.tile_m)
    width = next(width for width in spec.widths if width >= rows)
    dequantize_us = costs.dequantize_us * _unpacking(problem.packing)
    slab_us = together((dequantize_us, costs.multiply_us * width), costs.overlap)
    sms = usable_sms(machine.sm_count, splits, costs.cluster_packing)
    mean = parts / sms
    per_sm = max(mean + costs.rounding * (math.ceil(mean) - mean), 1)  # on the busiest
    sharing = min(spec.resident_ctas, math.ceil(mean))
    start_us = costs.start_us + costs.wave_us * max(ctas / machine.room(spec.resident_ctas) - 1, 0)
    if problem.use.routing != "dense" and not problem.use.activation:
        # A layer's second GEMM starts on the SMs that the first leaves early, and doubles up there.
        sharing, per_sm = spec.resident_ctas, max(per_sm, spec.resident_ctas)
        start_us += costs.late_start_us * (spec.resident_ctas == 1)
    if spec.slabs == 1:
        slab_us *= costs.alone if sharing == 1 else costs.paired
    part_us = spec.tile_n // SLAB * (ceil_div(k_blocks, splits) * slab_us + rows * costs.store_us)
    part_us += costs.tile_us / spec.resident_ctas + costs.reduce_us * math.log2(splits)

    weight_bytes = _weight_bytes(problem)
    out_bytes = 2 * problem.rows * problem.n // (1 + spec.gated)
    bounds = {
        "sm": per_sm * part_us,
        "l2": (blocks * weight_bytes + 2 * problem.rows * problem.k * columns) / costs.l2_rate,
        "memory": (problem.active_experts * weight_bytes + out_bytes) / costs.memory_rate
        + costs.latency_us
        * per_sm
        * ceil_div(k_blocks, splits)
        / (spec.stages * spec.resident_ctas),
    }
    single_use = _single_use(problem, blocks)
    launch = {
        "ctas": ctas,
        "cluster_ctas": splits,
        "band": 1 if single_use else _BAND,
        "single_use": int(single_use),
        "tile_rows": tile_rows,
    }
    score = start_us + together(bounds.values(), costs.overlap)
    return Choice(spec, spec.wanted(launch), score, {"start": start_us, **bounds})
