"""The dense GEMM's specs, made from a target's tile configs."""

import itertools
from collections.abc import Iterator
from functools import cache

from cutegen.archs import Arch
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.registry import Entry
from cutegen.core.spec import may_name
from cutegen.emitters.gemm.configs import GemmConfig
from cutegen.emitters.gemm.problem import Epilogue
from cutegen.emitters.gemm.spec import DENSE, GemmSpec

GemmEntry = Entry[GemmSpec, GemmConfig]


def entries(arch: Arch) -> list[GemmEntry]:
    """Return the tile configs of every schedule that has a table for the target."""
    return [Entry(schedule, x) for schedule, table in DENSE.on(arch) for x in table.configs]


@cache
def derive(arch: Arch, entry: GemmEntry, epilogue: Epilogue, debug: bool = False) -> GemmSpec:
    return entry.schedule.from_config(arch, entry.config, epilogue, debug)


def specs(arch: Arch, epilogue: Epilogue, debug: bool = False) -> list[GemmSpec]:
    return [derive(arch, entry, epilogue, debug) for entry in entries(arch)]


def variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Yield every kernel that `choose` can return."""
    if not may_name(pattern, GemmSpec.op):
        return
    floats, flags = FLOATS.values(), (False, True)
    for out, bias, accumulate, debug in itertools.product(floats, (None, *floats), flags, flags):
        yield from specs(arch, Epilogue(out, bias, accumulate), debug)


def samples(arch: Arch, epilogue: Epilogue = Epilogue()) -> list[GemmSpec]:  # noqa: B008
    """Return each schedule's first tile config, which is its most general one."""
    firsts = (Entry(schedule, table.configs[0]) for schedule, table in DENSE.on(arch))
    return [derive(arch, entry, epilogue) for entry in firsts]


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
