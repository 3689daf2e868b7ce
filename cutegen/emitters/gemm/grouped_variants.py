"""The grouped GEMM's specs, made from a target's tile configs."""

import itertools
from collections.abc import Iterator
from functools import cache

from cutegen.archs import Arch
from cutegen.core.dtypes import TYPES_16_BIT, DataType
from cutegen.core.spec import may_name
from cutegen.emitters import activations
from cutegen.emitters.gemm.grouped import GROUPED, GROUPINGS, GroupedSpec
from cutegen.emitters.gemm.problem import GroupedVariant

_GATE_UP = GroupedVariant("offsets", DataType.e4m3, activation="silu", gated=True)


@cache
def specs(
    arch: Arch, variant: GroupedVariant, debug: bool = False, native: bool = False
) -> list[GroupedSpec]:
    """Return a variant's kernels, with `native` also those of the opt-in schedules."""
    return [
        schedule.from_config(arch, config, variant, debug)
        for schedule, configs in GROUPED.on(arch)
        if (native or not schedule.opt_in) and schedule.serves(variant)
        for config in schedule.configs_for(variant, configs)
    ]


def _call_variants(pattern: str = "") -> Iterator[GroupedVariant]:
    """Yield the variants of grouped_blockwise_gemm, and of fused_moe's gate/up and down GEMMs."""
    yield from (GroupedVariant(grouping, out) for grouping in GROUPINGS for out in TYPES_16_BIT)
    yield from (GroupedVariant("offsets", out, DataType.f32) for out in TYPES_16_BIT)
    options = itertools.product((False, True), (None, DataType.f32), activations.forms(pattern))
    for power_of_two, bias, (activation, gated) in options:
        yield GroupedVariant("offsets", DataType.e4m3, bias, activation, gated, power_of_two)


def variants(arch: Arch, pattern: str = "*") -> Iterator[GroupedSpec]:
    """Yield every kernel that `choose` can return."""
    if may_name(pattern, GroupedSpec.op):
        for variant in _call_variants(pattern):
            yield from specs(arch, variant, "debug" in pattern, native=True)


def samples(arch: Arch) -> list[GroupedSpec]:
    """Return an expert layer's gate/up GEMM in each schedule."""
    return _first_of_each_schedule(arch, _GATE_UP)


def _first_of_each_schedule(arch: Arch, variant: GroupedVariant) -> list[GroupedSpec]:
    firsts: dict[type[GroupedSpec], GroupedSpec] = {}
    for spec in specs(arch, variant, native=True):
        firsts.setdefault(type(spec), spec)
    return list(firsts.values())


def catalog(arch: Arch) -> list[GroupedSpec]:
    """Return an expert layer's two GEMMs, and one kernel for each other grouping and output."""
    others = (
        GroupedVariant("indices"),
        GroupedVariant("masked"),
        GroupedVariant("psum", DataType.f16),
    )
    return [
        *specs(arch, GroupedVariant("offsets"), native=True),
        *samples(arch),
        *(specs(arch, variant)[0] for variant in others),
        *(spec for spec in _first_of_each_schedule(arch, others[-1]) if spec.opt_in),
    ]
