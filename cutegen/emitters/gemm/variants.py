"""The dense GEMM's specs, made from a target's tile configs."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from cutegen.archs import Arch
from cutegen.core.dtypes import FLOATS, TYPES_8_BIT, DataType
from cutegen.core.registry import Entry, Schedules
from cutegen.core.spec import may_name
from cutegen.emitters.gemm.configs import GemmConfig, GemmTable
from cutegen.emitters.gemm.problem import DenseVariant, Epilogue, ScaledVariant
from cutegen.emitters.gemm.scaled import SCALED
from cutegen.emitters.gemm.spec import DENSE, GemmSpec

GemmEntry = Entry[GemmSpec, GemmConfig]


def _schedules(variant: DenseVariant) -> Schedules[GemmSpec, GemmTable[Any]]:
    return SCALED if isinstance(variant, ScaledVariant) else DENSE


def entries(
    arch: Arch,
    variant: DenseVariant = Epilogue(),  # noqa: B008
    native: bool = False,
) -> list[GemmEntry]:
    """Return the tile configs of the target's schedules, with `native` also of the opt-in ones."""
    return [
        Entry(schedule, config)
        for schedule, table in _schedules(variant).on(arch)
        if (native or not schedule.opt_in) and schedule.serves(variant)
        for config in table.configs
    ]


@cache
def derive(arch: Arch, entry: GemmEntry, variant: DenseVariant, debug: bool = False) -> GemmSpec:
    return entry.schedule.from_config(arch, entry.config, variant, debug)


def specs(
    arch: Arch, variant: DenseVariant, debug: bool = False, native: bool = False
) -> list[GemmSpec]:
    return [derive(arch, entry, variant, debug) for entry in entries(arch, variant, native)]


def variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Yield every kernel that `choose` can return."""
    if not may_name(pattern, GemmSpec.op):
        return
    floats, flags = FLOATS.values(), (False, True)
    for out, bias, accumulate, debug in itertools.product(floats, (None, *floats), flags, flags):
        yield from specs(arch, Epilogue(out, bias, accumulate), debug, native=True)


def samples(arch: Arch, variant: DenseVariant = Epilogue()) -> list[GemmSpec]:  # noqa: B008
    """Return each schedule's first tile config, which is its most general one."""
    firsts: dict[type[GemmSpec], GemmEntry] = {}
    for entry in entries(arch, variant, native=True):
        firsts.setdefault(entry.schedule, entry)
    return [derive(arch, entry, variant) for entry in firsts.values()]


def _with_epilogues(arch: Arch, others: Sequence[DenseVariant]) -> list[GemmSpec]:
    """Return each schedule with these epilogues, and an opt-in one with the last that it serves."""
    found = [spec for other in others for spec in samples(arch, other)]
    native = {type(spec): spec for spec in found if spec.opt_in}
    return [*(spec for spec in found if not spec.opt_in), *native.values()]


def catalog(arch: Arch) -> list[GemmSpec]:
    """Return every config with a plain bf16 output, and each schedule with common epilogues."""
    others = [
        Epilogue(DataType.f16),
        Epilogue(DataType.f32),
        Epilogue(DataType.bf16, bias=DataType.bf16),
        Epilogue(DataType.f16, bias=DataType.f16),
        Epilogue(DataType.bf16, accumulate=True),
        Epilogue(DataType.f32, accumulate=True),
    ]
    return specs(arch, Epilogue(), native=True) + _with_epilogues(arch, others)


def scaled_variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Yield every kernel of scaled_gemm."""
    if may_name(pattern, SCALED.op):
        floats = FLOATS.values()
        for *options, debug in itertools.product(
            TYPES_8_BIT, floats, (None, *floats), (False, True)
        ):
            yield from specs(arch, ScaledVariant(*options), debug, native=True)


def scaled_catalog(arch: Arch) -> list[GemmSpec]:
    """Return every config for both operand types, and each schedule with other epilogues."""
    others = [
        ScaledVariant(DataType.e4m3, DataType.f16, bias=DataType.f16),
        ScaledVariant(DataType.s8, DataType.f32, bias=DataType.f32),
    ]
    plain = [x for operand in TYPES_8_BIT for x in specs(arch, ScaledVariant(operand), native=True)]
    return plain + _with_epilogues(arch, others)
