"""From a target's grouped layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache

from cutegen.archs import Arch
from cutegen.archs.gemm import MmaLayout
from cutegen.core.dtypes import HALVES, DataType
from cutegen.core.spec import may_name, with_max_stages
from cutegen.emitters import activations
from cutegen.emitters.gemm.grouped import GROUPINGS, GroupedSpec, MmaGroupedSpec, WgmmaGroupedSpec
from cutegen.emitters.gemm.problem import GroupedVariant


@cache
def specs(arch: Arch, use: GroupedVariant, debug: bool = False) -> list[GroupedSpec]:
    """Only the first, which is the widest, holds a gate."""
    found: list[GroupedSpec] = []
    for layout in arch.gemm.grouped[: 1 if use.gated else None]:
        fields = dataclasses.asdict(layout) | use._asdict()
        kind = MmaGroupedSpec if isinstance(layout, MmaLayout) else WgmmaGroupedSpec
        least = kind(arch=arch.name, debug=debug, stages=2, **fields)
        budget = arch.shared_budget(fields.get("resident_ctas", 1))
        found.append(with_max_stages(least, least.pipeline, budget))
    return found


def _uses() -> Iterator[GroupedVariant]:
    """Those of grouped_blockwise_gemm, and of both halves of fused_moe."""
    yield from itertools.starmap(GroupedVariant, itertools.product(GROUPINGS, HALVES))
    yield from (GroupedVariant("offsets", out, DataType.f32) for out in HALVES)
    options = itertools.product((False, True), (None, DataType.f32), activations.forms())
    for power_of_two, bias, (activation, gated) in options:
        yield GroupedVariant("offsets", DataType.e4m3, bias, activation, gated, power_of_two)


def variants(arch: Arch, pattern: str = "*") -> Iterator[GroupedSpec]:
    """Every kernel that `choose` can return."""
    if may_name(pattern, GroupedSpec.op):
        for use in _uses():
            yield from specs(arch, use, "debug" in pattern)


def samples(arch: Arch) -> list[GroupedSpec]:
    """The first GEMM of an expert layer."""
    return specs(arch, GroupedVariant("offsets", DataType.e4m3, None, "silu", True))[:1]


def catalog(arch: Arch) -> list[GroupedSpec]:
    """A whole expert layer, and each other layout of the rows."""
    layer = GroupedVariant("offsets"), GroupedVariant("offsets", DataType.e4m3, None, "silu", True)
    others = (
        GroupedVariant("indices"),
        GroupedVariant("masked"),
        GroupedVariant("offsets", DataType.f16),
    )
    return [*(s for use in layer for s in specs(arch, use)), *(specs(arch, x)[0] for x in others)]
