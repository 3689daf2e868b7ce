"""Choosing Marlin kernels. The routing is on the device, so the model expects it to be uniform."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs.marlin import MarlinCosts
from cutegen.archs.mma import MmaCosts
from cutegen.emitters import stripes
from cutegen.emitters.choice import Choice, Machine, first_among, together, tuned
from cutegen.emitters.cluster_sum import SPLITS
from cutegen.emitters.elements import DataType, short_name
from cutegen.emitters.marlin import variants
from cutegen.emitters.marlin.packing import BLOCK, SLAB, Packing
from cutegen.emitters.marlin.spec import MarlinSpec
from cutegen.emitters.marlin.variants import Use
from cutegen.emitters.spec import Spec

_BAND = 8  # blocks of rows that sweep the channels together, and so share weights in L2


@dataclass(frozen=True)
class MarlinProblem:
    rows: int  # of the output
    n: int
    k: int
    dtype: DataType
    packing: Packing
    use: Use = Use()  # noqa: RUF009 (immutable)
    experts: int = 1  # that the rows are spread over
    block_rows: int = 0  # of a sorted routing
    most_blocks: int = 0

    def __str__(self) -> str:
        words = f"rows={self.rows} n={self.n} k={self.k} experts={self.experts}"
        blocks = {"block_rows": self.block_rows, "most_blocks": self.most_blocks}
        options = [
            f"{name}={short_name(value) if isinstance(value, DataType) else value}"
            for name, value in (self.use._asdict() | blocks).items()
            if value
        ]
        return " ".join(["marlin", str(self.packing), short_name(self.dtype), words, *options])

    @property
    def active_experts(self) -> float:
        return float(self.experts * (1 - (1 - 1 / self.experts) ** self.rows))

    def blocks(self, tile_m: int) -> tuple[float, int]:
        """How many blocks of rows to expect, and how many there can be."""
        if self.use.routing != "sorted":
            count = self.rows if self.use.routing == "direct" else ceil_div(self.rows, tile_m)
            return count, count
        mean = self.rows / self.experts
        rows = NormalDist(mean, math.sqrt(mean))
        height = min(self.block_rows, tile_m)  # a taller block is cut
        further = range(height, int(mean + 4 * rows.stdev) + 1, height)
        more = self.experts * sum(1 - rows.cdf(start + 0.5) for start in further)
        most = self.most_blocks * ceil_div(self.block_rows, tile_m)
        return min(self.active_experts + more, most), most


def sorted_slots(rows: int, experts: int, block_rows: int) -> int:
    """The size of moe_align's sorted ids, as vLLM has it: enough for any routing."""
    return rows * block_rows if rows < experts else rows + experts * (block_rows - 1)


def choose(
    problem: MarlinProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(
    problem: MarlinProblem, machine: Machine, costs: MarlinCosts | None = None
) -> list[Choice]:
    """Every legal launch, cheapest first."""
    specs = variants.specs(machine.arch, problem.dtype, problem.packing, problem.use, machine.debug)
    model = costs or machine.arch.marlin.costs
    if isinstance(model, MmaCosts):
        choices = [choice for spec in specs for choice in _striped(spec, problem, machine, model)]
    else:
        choices = [
            _scored(spec, problem, ctas, splits, machine, model)
            for spec in specs
            if spec.tile_m >= problem.block_rows
            for ctas, splits in _grids(spec, problem, machine)
        ]
    return sorted(choices, key=lambda choice: choice.score)


def routed(problem: MarlinProblem, block_rows: int, local_experts: int) -> MarlinProblem:
    """The problem under direct routing, if block_rows is 0, or else under sorted routing."""
    if not block_rows:
        return replace(problem, use=problem.use._replace(routing="direct"))
    most = min(sorted_slots(problem.rows, local_experts, block_rows) // block_rows, problem.rows)
    use = problem.use._replace(routing="sorted", mapped=False)
    return replace(problem, use=use, block_rows=block_rows, most_blocks=most)


def layer_options(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None = None,
) -> dict[int, float]:
    """The score of a layer's two GEMMs for each size of block; 0 stands for direct routing."""
    menu, scores = machine.arch.marlin, {}
    for block_rows in (0, *sorted({layout.widths[-1] for layout in menu.layouts})):
        problems = (routed(half, block_rows, local_experts) for half in (up, down))
        halves = [first_among(ranked(problem, machine), among) for problem in problems]
        if all(halves):
            sort_us = menu.costs.sort_us if block_rows else 0
            scores[block_rows] = sort_us + sum(half.score for half in halves if half)
    return scores


class _Sorting(NamedTuple):
    block_rows: int
    score: float

    @property
    def label(self) -> str:
        return f"block_rows={self.block_rows}"


def choose_block_rows(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None,
    must_sort: bool,
) -> int:
    """If `among` cannot serve, the cache may; if not, a later error says what to build."""

    def options(among: Container[Spec] | None) -> list[_Sorting]:
        scores = layer_options(up, down, local_experts, machine, among)
        return [_Sorting(size, us) for size, us in scores.items() if size or not must_sort]

    usable = options(among) or options(None)
    default = min(usable, key=lambda option: option.score)
    layer = f"fused_moe local_experts={local_experts}{' sorted' * must_sort}: {up}; {down}"
    found = machine.winners.pick(layer, default, lambda: options(None)) or default
    return (found if found.block_rows in dict(usable) else default).block_rows


def _striped(
    spec: MarlinSpec, problem: MarlinProblem, machine: Machine, costs: MmaCosts
) -> Iterator[Choice]:
    (blocks, most), packing = problem.blocks(spec.tile_m), problem.packing
    blocks, columns = max(blocks, 1), ceil_div(problem.n, spec.tile_n)
    rows, k_blocks = min(problem.rows / blocks, spec.tile_m), ceil_div(problem.k, BLOCK)
    width, slabs = next(width for width in spec.widths if width >= rows), spec.tile_n // SLAB
    multiply_us = 2 * BLOCK * spec.tile_n * width / costs.multiply_rate
    unpack_us = slabs * costs.unpack_us * _unpacking(packing)
    weight_bytes = ceil_div(problem.n, SLAB) * k_blocks * packing.block_bytes
    tiles = stripes.Tiles(
        blocks * columns, max(most, 1) * columns, k_blocks, rows, (spec.tile_m, spec.tile_n),
        block_us=together((multiply_us, unpack_us), costs.overlap),
        block_bytes=slabs * packing.block_bytes + 2 * BLOCK * rows,
        memory_bytes=problem.active_experts * weight_bytes + 2 * problem.rows * problem.n,
    )  # fmt: skip
    band = 1 if blocks < 1.1 * problem.active_experts else _BAND
    return stripes.launches(
        spec, tiles, (spec.stages, spec.resident_ctas), machine, costs, band=band
    )


def _unpacking(packing: Packing) -> float:
    """A format's work in dequantising, against int4's."""
    return (1 if packing.bits == 4 else 1.5) * (2 if packing.lookup else 1)


def _grids(spec: MarlinSpec, problem: MarlinProblem, machine: Machine) -> Iterator[tuple[int, int]]:
    """Pairs of (CTAs, splits). A cluster takes one tile; a lone CTA walks through many."""
    most_tiles = max(problem.blocks(spec.tile_m)[1], 1) * ceil_div(problem.n, spec.tile_n)
    room = machine.room(spec.resident_ctas)
    yield min(most_tiles, room), 1
    if spec.slabs == 1 and not machine.batch_invariant:
        for splits in SPLITS[1:]:
            waves = 1 if machine.shared else 8
            if splits <= ceil_div(problem.k, BLOCK) and most_tiles * splits <= room * waves:
                yield most_tiles * splits, splits


def _scored(
    spec: MarlinSpec,
    problem: MarlinProblem,
    ctas: int,
    splits: int,
    machine: Machine,
    costs: MarlinCosts,
) -> Choice:
    blocks, columns = max(problem.blocks(spec.tile_m)[0], 1), ceil_div(problem.n, spec.tile_n)
    parts, k_blocks = blocks * columns * splits, ceil_div(problem.k, BLOCK)
    rows = min(problem.rows / blocks, spec.tile_m)
    width = next(width for width in spec.widths if width >= rows)
    dequantize_us = costs.dequantize_us * _unpacking(problem.packing)
    slab_us = together((dequantize_us, costs.multiply_us * width), costs.overlap)
    sms = machine.sm_count * costs.cluster_packing ** max(math.log2(splits) - 1, 0)
    mean = parts / sms
    per_sm = max(mean + costs.rounding * (math.ceil(mean) - mean), 1)  # on the busiest
    sharing = min(spec.resident_ctas, math.ceil(mean))
    if problem.use.routing != "dense" and not problem.use.activation:
        # A layer's second GEMM starts on the SMs that the first leaves early, and doubles up there.
        sharing, per_sm = spec.resident_ctas, max(per_sm, spec.resident_ctas)
    if spec.slabs == 1:
        slab_us *= costs.alone if sharing == 1 else costs.paired
    part_us = spec.tile_n // SLAB * (ceil_div(k_blocks, splits) * slab_us + rows * costs.store_us)
    part_us += costs.tile_us / spec.resident_ctas + costs.reduce_us * math.log2(splits)

    weight_bytes = ceil_div(problem.n, SLAB) * k_blocks * problem.packing.block_bytes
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
    single_use = blocks < 1.1 * problem.active_experts
    launch = {
        "ctas": ctas,
        "cluster_ctas": splits,
        "band": 1 if single_use else _BAND,
        "single_use": int(single_use),
    }
    score = costs.start_us + together(bounds.values(), costs.overlap)
    return Choice(spec, launch, score, {"start": costs.start_us, **bounds})
