"""From a target's grouped layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from cutegen.archs import Arch
from cutegen.archs.gemm import MmaLayout
from cutegen.core.dtypes import HALVES, DataType
from cutegen.core.spec import deepened, may_name
from cutegen.emitters import activations
from cutegen.emitters.gemm.grouped import GROUPINGS, GroupedSpec, MmaGroupedSpec, WgmmaGroupedSpec


class Use(NamedTuple):
    """What a call decides about its kernel."""

    grouping: str
    out: DataType = DataType.bf16
    bias: DataType | None = None
    activation: str | None = None
    gated: bool = False
    power_of_two: bool = False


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


def _uses() -> Iterator[Use]:
    """Those of grouped_blockwise_gemm, and of both halves of fused_moe."""
    yield from itertools.starmap(Use, itertools.product(GROUPINGS, HALVES))
    yield from (Use("offsets", out, DataType.f32) for out in HALVES)
    options = itertools.product((False, True), (None, DataType.f32), activations.forms())
    for power_of_two, bias, (activation, gated) in options:
        yield Use("offsets", DataType.e4m3, bias, activation, gated, power_of_two)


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
