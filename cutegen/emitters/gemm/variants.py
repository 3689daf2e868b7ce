"""From a target's layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from cutegen.archs import Arch
from cutegen.archs.gemm import GemmLayout, MmaLayout, PersistentLayout, SplitKLayout
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.spec import may_name, with_max_stages
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import Epilogue
from cutegen.emitters.gemm.spec import GemmSpec
from cutegen.emitters.gemm.split_k import SplitKSpec

_KINDS: dict[type, type[GemmSpec]] = {
    PersistentLayout: PersistentSpec,
    SplitKLayout: SplitKSpec,
    MmaLayout: MmaGemmSpec,
}


@cache
def derive(arch: Arch, layout: GemmLayout, epilogue: Epilogue, debug: bool = False) -> GemmSpec:
    """Give the layout as many stages as its share of shared memory holds."""
    fields: dict[str, Any] = dataclasses.asdict(layout)
    budget, kind = arch.shared_budget(fields.get("resident_ctas", 1)), _KINDS[type(layout)]
    if kind is SplitKSpec:  # it works them out from its shared memory
        del fields["resident_ctas"]
    least = kind(arch=arch.name, debug=debug, stages=2, **fields, **epilogue._asdict())
    return with_max_stages(least, least.pipeline, budget)


def specs(arch: Arch, epilogue: Epilogue, debug: bool = False) -> list[GemmSpec]:
    return [derive(arch, layout, epilogue, debug) for layout in arch.gemm.layouts]


def variants(arch: Arch, pattern: str = "*") -> Iterator[GemmSpec]:
    """Every kernel that `choose` can return."""
    if not may_name(pattern, GemmSpec.op):
        return
    floats, flags = FLOATS.values(), (False, True)
    for out, bias, accumulate, debug in itertools.product(floats, (None, *floats), flags, flags):
        yield from specs(arch, Epilogue(out, bias, accumulate), debug)


def samples(arch: Arch, epilogue: Epilogue = Epilogue()) -> list[GemmSpec]:  # noqa: B008
    """The first layout of each schedule, which targets list for being their most general."""
    every = specs(arch, epilogue)
    return [next(s for s in every if type(s) is kind) for kind in dict.fromkeys(map(type, every))]


def catalog(arch: Arch) -> list[GemmSpec]:
    """Every layout with a plain bf16 output, and each schedule with the common other epilogues."""
    others = [
        Epilogue(DataType.f16),
        Epilogue(DataType.f32),
        Epilogue(DataType.bf16, bias=DataType.bf16),
        Epilogue(DataType.f16, bias=DataType.f16),
        Epilogue(DataType.bf16, accumulate=True),
        Epilogue(DataType.f32, accumulate=True),
    ]
    return specs(arch, Epilogue()) + [spec for other in others for spec in samples(arch, other)]
