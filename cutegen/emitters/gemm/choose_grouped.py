"""The grouped GEMM's kernels, and choosing one. The counts are on the device, so it goes by their
mean."""

import dataclasses
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs import Arch
from cutegen.archs.gemm import MmaLayout
from cutegen.emitters.choice import Choice, Machine, first_among, tuned
from cutegen.emitters.elements import HALVES, DataType, short_name
from cutegen.emitters.gemm.grouped import GROUPINGS, GroupedSpec, MmaGroupedSpec, WgmmaGroupedSpec
from cutegen.emitters.gemm.spec import BAND_TOKENS, BLOCK, WARP_ROWS
from cutegen.emitters.marlin.spec import ACTIVATIONS
from cutegen.emitters.spec import Spec, deepened, may_name

_FLAGS = (False, True)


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
        grouping, out, bias, activation, gated = self.use
        words = [
            f"grouped_blockwise_gemm {grouping} groups={self.groups} rows={self.rows}",
            f"most_rows={self.most_rows} n={self.n} k={self.k} out={short_name(out)}",
            bias and f"bias={short_name(bias)}",
            activation and "gated" * gated + activation,
        ]
        return " ".join(word for word in words if word)


@cache
def specs(arch: Arch, use: Use, debug: bool = False) -> list[GroupedSpec]:
    """Only the first, which is the widest, holds a gate."""
    found: list[GroupedSpec] = []
    for layout in arch.gemm.grouped[: 1 if use.gated else None]:
        fields = dataclasses.asdict(layout) | use._asdict()
        kind = MmaGroupedSpec if isinstance(layout, MmaLayout) else WgmmaGroupedSpec
        least = kind(arch=arch.name, debug=debug, stages=2, **fields)
        budget = arch.shared_budget(fields.get("resident_ctas", 1))
        found.append(deepened(least, least.pipeline, budget))
    return found


def choose(
    problem: GroupedProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(problem: GroupedProblem, machine: Machine) -> list[Choice]:
    """Every layout gives the same bits. A score is the time in blocks of 128 weight rows."""
    choices = [
        _scored(s, problem, machine) for s in specs(machine.arch, problem.use, machine.debug)
    ]
    return sorted(choices, key=lambda choice: choice.score)


def _scored(spec: GroupedSpec, problem: GroupedProblem, machine: Machine) -> Choice:
    active = max(min(problem.groups, problem.rows), 1)
    rows, columns = problem.rows / active, ceil_div(problem.n, spec.tile_n)
    tiles = active * columns * max(ceil_div(round(rows), spec.tile_m), 1)
    slabs, room = spec.tile_n // BLOCK, machine.room(getattr(spec, "resident_ctas", 1))
    speed = 1 + 0.1 * (slabs - 1) * min(rows / 32, 1)  # a wide tile loads its tokens less often
    most = (problem.most_rows // spec.tile_m + min(problem.groups, problem.most_rows)) * columns
    launch = {
        "ctas": min(room, max(most, 1)),
        "cluster_ctas": 1,
        "band": BAND_TOKENS // spec.tile_m,
        "single_use": int(rows <= 2),
        "a_box": (1, spec.tile_m),
        "a_part_box": (1, WARP_ROWS),
        "b_box": (1, spec.tile_n),
        "out_map_box": (1, WARP_ROWS),
    }
    return Choice(spec, spec.wanted(launch), (tiles / machine.sm_count + 0.5) * slabs / speed)


def _uses() -> Iterator[Use]:
    """Those of grouped_blockwise_gemm, and of both halves of fused_moe."""
    yield from itertools.starmap(Use, itertools.product(GROUPINGS, HALVES))
    yield from (Use("offsets", out, DataType.f32) for out in HALVES)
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
