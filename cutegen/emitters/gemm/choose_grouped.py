"""The grouped GEMM's kernels, and choosing one. The counts are on the device, so it goes by their
mean."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs import Arch
from cutegen.emitters.choice import Choice, Machine, first_among
from cutegen.emitters.elements import DataType
from cutegen.emitters.gemm.grouped import GROUPINGS, GroupedSpec
from cutegen.emitters.gemm.spec import BLOCK, WARP_ROWS
from cutegen.emitters.gemm.variants import menu_of
from cutegen.emitters.marlin.spec import ACTIVATIONS, HALF_TYPES
from cutegen.emitters.spec import Spec, deepened, may_name

_FLAGS = (False, True)
_BAND_ROWS = 2048  # that sweep the weights together


class Use(NamedTuple):
    """What a call decides about its kernel."""

    grouping: str
    out: DataType = DataType.bf16
    bias: DataType | None = None
    activation: str | None = None
    gated: bool = False


@dataclass(frozen=True)
class GroupedProblem:
    groups: int
    rows: int  # expected, in all groups together
    most_rows: int
    n: int
    k: int
    use: Use

    def __str__(self) -> str:
        sizes = f"groups={self.groups} rows={self.rows} n={self.n} k={self.k}"
        return f"grouped_blockwise_gemm {self.use.grouping} {sizes}"


@cache
def derive(arch: Arch, tile_n: int, unrolled: bool, use: Use, debug: bool = False) -> GroupedSpec:
    fields: dict[str, Any] = use._asdict() | {"tile_n": tile_n, "unrolled": unrolled}
    least = GroupedSpec(arch=arch.name, debug=debug, stages=2, **fields)
    return deepened(least, least.pipeline, arch.shared_bytes)


def specs(arch: Arch, use: Use, debug: bool = False) -> list[GroupedSpec]:
    """The widest also comes unrolled, and is the only one that holds a gate."""
    widest, *others = menu_of(arch).grouped_widths
    layouts = [(widest, False), (widest, True), *((n, False) for n in others if not use.gated)]
    return [derive(arch, *layout, use, debug) for layout in layouts]


def choose(
    problem: GroupedProblem, machine: Machine, among: Collection[Spec] | None = None
) -> Choice | None:
    return first_among(ranked(problem, machine), among)


def ranked(problem: GroupedProblem, machine: Machine) -> list[Choice]:
    """Every layout gives the same bits. A score is the time in blocks of 128 weight rows."""
    choices = [
        _scored(s, problem, machine) for s in specs(machine.arch, problem.use, machine.debug)
    ]
    return sorted(choices, key=lambda choice: choice.score)


def _scored(spec: GroupedSpec, problem: GroupedProblem, machine: Machine) -> Choice:
    active = max(min(problem.groups, problem.rows), 1)
    rows, columns = problem.rows / active, ceil_div(problem.n, spec.tile_n)
    ctas = 2 if rows > spec.tile_m and machine.sm_count > 1 else 1
    tiles = active * columns * max(ceil_div(round(rows), ctas * spec.tile_m), 1) * ctas
    # A wide tile loads fewer tokens for its weights, and unrolling spares instructions unless it
    # makes tiles skip stages.
    skips = ceil_div(problem.k, BLOCK) % spec.stages
    speed = 1 + 0.1 * (spec.slabs - 1) * min(rows / 32, 1)
    speed *= (0.9 if skips or rows < spec.tile_m else 1.02) if spec.unrolled else 1
    most = (problem.most_rows // spec.tile_m + min(problem.groups, problem.most_rows)) * columns
    launch = {
        "ctas": min(machine.sm_count // ctas, max(most, 1)) * ctas,
        "cluster_ctas": ctas,
        "band": _BAND_ROWS // (spec.tile_m * ctas),
        "single_use": int(1.25 * rows <= ctas * spec.tile_m),
        "a_box": (1, spec.tile_m),
        "a_part_box": (1, spec.widths[0]),
        "b_box": (1, spec.tile_n),
        "out_map_box": (1, WARP_ROWS),
    }
    return Choice(spec, launch, (tiles / machine.sm_count + 0.5) * spec.slabs / speed)


def _uses() -> Iterator[Use]:
    """Those of grouped_blockwise_gemm, and of both halves of fused_moe."""
    yield from itertools.starmap(Use, itertools.product(GROUPINGS, HALF_TYPES))
    yield from (Use("offsets", out, DataType.f32) for out in HALF_TYPES)
    for bias, activation, gated in itertools.product((None, DataType.f32), ACTIVATIONS, _FLAGS):
        if gated or activation != "swigluoai":
            yield Use("offsets", DataType.e4m3, bias, activation, gated)


def variants(arch: Arch, pattern: str = "*") -> Iterator[GroupedSpec]:
    """Every kernel that `choose` can return."""
    if may_name(pattern, GroupedSpec.op):
        for use in _uses():
            yield from specs(arch, use, "debug" in pattern)


def samples(arch: Arch) -> list[GroupedSpec]:
    """The first GEMM of an expert layer."""
    return specs(arch, Use("offsets", DataType.e4m3, None, "silu", True))[:1]


def catalog(arch: Arch) -> list[GroupedSpec]:
    """A whole expert layer, and each other layout of the rows."""
    layer = Use("offsets"), Use("offsets", DataType.e4m3, None, "silu", True)
    others = Use("indices"), Use("masked"), Use("offsets", DataType.f16)
    return [*(s for use in layer for s in specs(arch, use)), *(specs(arch, x)[0] for x in others)]
