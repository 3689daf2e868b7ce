"""Every way to launch a GEMM kernel on a problem, with the time that it should take.

Three things can bound a launch: its busiest SM, the traffic from L2 to all SMs, and the traffic
from memory. They overlap imperfectly, and a fixed time for starting and finishing comes on top.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutegen._numbers import ceil_div, round_up
from cutegen.archs.arch import Feature
from cutegen.archs.gemm import GemmCosts
from cutegen.archs.mma import MmaCosts
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import byte_size
from cutegen.emitters import stream_k
from cutegen.emitters.cluster_reduce import SPLITS, usable_sms
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.spec import BAND_TOKENS, BLOCK, GemmSpec
from cutegen.emitters.gemm.split_k import SplitKSpec


class Sizes(NamedTuple):
    m: int
    n: int
    k: int


def launches(spec: GemmSpec, sizes: Sizes, machine: Machine) -> Iterator[Choice]:
    costs = machine.arch.gemm.costs
    if isinstance(costs, MmaCosts):
        assert isinstance(spec, MmaGemmSpec)
        yield from _striped(spec, sizes, machine, costs)
    elif isinstance(spec, PersistentSpec):
        paired = sizes.m > spec.tile_m and machine.runs_cluster(2)
        for cluster_ctas in (1, 2) if paired else (1,):
            yield _persistent(spec, sizes, cluster_ctas, machine, costs)
    elif isinstance(spec, SplitKSpec):
        for ctas, splits in _split_k_grids(spec, sizes, machine):
            yield _split_k(spec, sizes, ctas, splits, machine, costs)


def _striped(
    spec: MmaGemmSpec, sizes: Sizes, machine: Machine, costs: MmaCosts
) -> Iterator[Choice]:
    m, n, k = sizes
    down = ceil_div(m, spec.tile_m)
    count, rows = down * ceil_div(n, spec.tile_n), m / down
    width = round_up(math.ceil(rows), 8)
    multiply_us = 2 * BLOCK * spec.tile_n * width / costs.multiply_rate
    # Every warp widens all the tokens for itself.
    widen_us = (spec.tile_n + spec.roles["consumer"].warps * width) * BLOCK / 8192 * costs.unpack_us
    native = Feature.FP8_MMA_SYNC in machine.arch.features
    tiles = stream_k.Tiles(
        count, count, ceil_div(k, BLOCK), rows, (spec.tile_m, spec.tile_n),
        block_us=multiply_us / 2 if native else together((multiply_us, widen_us), costs.overlap),
        block_bytes=BLOCK * (rows + spec.tile_n),
        memory_bytes=k * (m + n) + m * n * byte_size(spec.out) * (1 + spec.accumulate),
    )  # fmt: skip
    band = min(down, BAND_TOKENS // spec.tile_m)
    return stream_k.launches(
        spec, tiles, (spec.stages, spec.resident_ctas), machine, costs, band=band
    )


def _persistent(
    spec: PersistentSpec, sizes: Sizes, cluster_ctas: int, machine: Machine, costs: GemmCosts
) -> Choice:
    m, n, k = sizes
    rows, columns = ceil_div(m, spec.tile_m * cluster_ctas), ceil_div(n, spec.tile_n)
    clusters = min(rows * columns, machine.sm_count // cluster_ctas)
    waves = ceil_div(rows * columns, clusters)
    busy = rows * columns * cluster_ctas / (waves * machine.sm_count)
    block_us = costs.block_us[spec.tile_m, spec.tile_n] * busy**costs.idle_power
    tile_us = ceil_div(k, BLOCK) * block_us + costs.store_us[spec.tile_m, spec.tile_n]
    start_us = costs.persistent_start_us + min(m, spec.tile_m) * spec.tile_n * costs.last_store_us
    if cluster_ctas > 1:
        start_us, tile_us = start_us + costs.pair_us, tile_us * costs.pair_slowdown
    launch = {
        "ctas": clusters * cluster_ctas,
        "cluster_ctas": cluster_ctas,
        "band": min(rows, BAND_TOKENS // (spec.tile_m * cluster_ctas)),
    }
    return _scored(spec, launch, sizes, start_us, waves * tile_us, rows, costs)


def _split_k_grids(spec: SplitKSpec, sizes: Sizes, machine: Machine) -> Iterator[tuple[int, int]]:
    """Pairs of (CTAs, splits). A cluster takes one tile; a lone CTA walks through many."""
    tiles = ceil_div(sizes.m, spec.tile_m) * ceil_div(sizes.n, spec.tile_n)
    room = machine.room(spec.resident_ctas)
    for ctas in sorted({min(tiles, machine.sm_count), min(tiles, room)}):
        yield ctas, 1
    if machine.batch_invariant:  # the order of a token's sum must not follow from M
        return
    for splits in filter(machine.runs_cluster, SPLITS[1:]):
        waves = 1 if machine.shared else 3
        if splits <= ceil_div(sizes.k, BLOCK) and tiles * splits <= room * waves:
            yield tiles * splits, splits


def _split_k(
    spec: SplitKSpec, sizes: Sizes, ctas: int, splits: int, machine: Machine, costs: GemmCosts
) -> Choice:
    m, n, k = sizes
    rows = ceil_div(m, spec.tile_m)
    parts = rows * ceil_div(n, spec.tile_n) * splits
    blocks = ceil_div(ceil_div(k, BLOCK), splits)
    sms = usable_sms(machine.sm_count, splits, costs.cluster_packing)
    room = sms * spec.resident_ctas

    # A CTA's parts follow each other, and those of CTAs on one SM share what it can take in.
    block_us = costs.block_us[spec.tile_m, spec.tile_n] + costs.latency_us / spec.stages
    part_us = blocks * block_us + costs.store_us[spec.tile_m, spec.tile_n]
    chain_us = math.ceil(parts / min(ctas, room)) * part_us
    part_bytes = blocks * BLOCK * (min(m, spec.tile_m) + spec.tile_n)
    intake_us = math.ceil(parts / sms) * part_bytes / costs.sm_rate
    sm_us = together((chain_us, intake_us), costs.overlap)

    crowded = min(1.0, max(0.0, 2 * ctas - room) / min(ctas, room))
    start_us = costs.split_k_start_us + costs.late_start_us * crowded
    start_us += spec.tile_m * spec.tile_n * costs.last_store_us + costs.reduce_us * math.log2(
        splits
    )
    sm_us += (math.ceil(ctas / room) - 1) * start_us  # later waves of CTAs start afresh
    return _scored(
        spec, {"ctas": ctas, "cluster_ctas": splits}, sizes, start_us, sm_us, rows, costs
    )


def _scored(
    spec: GemmSpec,
    launch: dict[str, int],
    sizes: Sizes,
    start_us: float,
    sm_us: float,
    weight_reads: int,
    costs: GemmCosts,
) -> Choice:
    m, n, k = sizes
    out_bytes = m * n * byte_size(spec.out) * (1 + spec.accumulate)
    split = isinstance(spec, SplitKSpec) and launch["cluster_ctas"] > 1
    memory_rate = costs.memory_rate / (costs.split_slowdown if split else 1)
    bounds = {
        "sm": sm_us,
        "l2": (k * (m * ceil_div(n, spec.tile_n) + n * weight_reads) + out_bytes) / costs.l2_rate,
        "memory": (k * (m + n) + out_bytes) / memory_rate,
    }
    score = start_us + together(bounds.values(), costs.overlap)
    return Choice(spec, launch, score, {"start": start_us, **bounds})
