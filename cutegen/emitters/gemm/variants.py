"""The dense GEMM's specs, made from a target's tile configs."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from cutegen.archs import Arch
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.registry import Entry, Schedules
from cutegen.core.spec import may_name
from cutegen.emitters.gemm.configs import GemmConfig, GemmTable
from cutegen.emitters.gemm.problem import DenseVariant, Epilogue, ScaledVariant
from cutegen.emitters.gemm.scaled import OPERANDS, SCALED
from cutegen.emitters.gemm.spec import DENSE, GemmSpec

GemmEntry = Entry[GemmSpec, GemmConfig]


def _schedules(variant: DenseVariant) -> Schedules[GemmSpec, GemmTable[Any]]:
    return SCALED if isinstance(variant, ScaledVariant) else DENSE


def entries(arch: Arch, variant: DenseVariant = Epilogue()) -> list[GemmEntry]:  # noqa: B008
    """Return the tile configs of every schedule that has a table for the target."""
    tables = _schedules(variant).on(arch)
    return [Entry(schedule, x) for schedule, table in tables for x in table.configs]


@cache
def derive(arch: Arch, entry: GemmEntry, variant: DenseVariant, debug: bool = False) -> GemmSpec:
    return entry.schedule.from_config(arch, entry.config, variant, debug)


def specs(arch: Arch, variant: DenseVariant, debug: bool = False) -> list[GemmSpec]:
    return [derive(arch, entry, variant, debug) for entry in entries(arch, variant)]


def variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Yield every kernel that `choose` can return."""
    if not may_name(pattern, GemmSpec.op):
        return
    floats, flags = FLOATS.values(), (False, True)
    for out, bias, accumulate, debug in itertools.product(floats, (None, *floats), flags, flags):
        yield from specs(arch, Epilogue(out, bias, accumulate), debug)


def samples(arch: Arch, variant: DenseVariant = Epilogue()) -> list[GemmSpec]:  # noqa: B008
    """Return each schedule's first tile config, which is its most general one."""
    tables = _schedules(variant).on(arch)
    return [derive(arch, Entry(schedule, table.configs[0]), variant) for schedule, table in tables]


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
    return specs(arch, Epilogue()) + [spec for other in others for spec in samples(arch, other)]


def scaled_variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Yield every kernel of scaled_gemm."""
    if may_name(pattern, SCALED.op):
        floats = FLOATS.values()
        for *options, debug in itertools.product(OPERANDS, floats, (None, *floats), (False, True)):
            yield from specs(arch, ScaledVariant(*options), debug)


def scaled_catalog(arch: Arch) -> list[GemmSpec]:
    """Return every config for both operand types, and each schedule with other epilogues."""
    others = [
        ScaledVariant(DataType.e4m3, DataType.f16, bias=DataType.f16),
        ScaledVariant(DataType.s8, DataType.f32, bias=DataType.f32),
    ]
    plain = [spec for operand in OPERANDS for spec in specs(arch, ScaledVariant(operand))]
    return plain + [spec for other in others for spec in samples(arch, other)]
