"""From a target's attention layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.archs.attention import AttentionLayout, AttentionMenu
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.emitters.attention.spec import INPUT_TYPES, AttentionSpec
from cutegen.emitters.elements import FLOATS, DataType
from cutegen.emitters.spec import Spec, may_name


class Features(NamedTuple):
    """What changes the work inside a tile."""

    local: bool = False
    masked: bool = False
    softcap: bool = False
    alibi: bool = False


def menu_of(arch: Arch) -> AttentionMenu:
    arch.require(AttentionSpec.op)
    assert arch.attention is not None
    return arch.attention


def layouts(arch: Arch, dtype: DataType) -> tuple[AttentionLayout, ...]:
    menu = menu_of(arch)
    return menu.fp8 if dtype == DataType.e4m3 else menu.halves


def usual_out(dtype: DataType) -> DataType:
    return DataType.bf16 if dtype == DataType.e4m3 else dtype


@cache
def derive(
    arch: Arch,
    layout: AttentionLayout,
    dtype: DataType,
    out: DataType,
    features: Features = Features(),  # noqa: B008 (immutable)
    debug: bool = False,
) -> AttentionSpec:
    """Features take registers and shared memory, which the layout gives up for them."""
    if features.masked:
        keys = 128 if layout.dim <= 128 and dtype != DataType.e4m3 else 64
        queries = "single" if layout.queries == "single" else "double"
        layout = dataclasses.replace(
            layout, warpgroups=2, stages=2, block_keys=keys, queries=queries
        )
    fields = dataclasses.asdict(layout) | features._asdict()
    del fields["cost"]
    return AttentionSpec(arch=arch.name, debug=debug, dtype=dtype, out=out, **fields)


def covering(arch: Arch, dtype: DataType, dim: int, dim_v: int) -> list[AttentionLayout]:
    """The layouts that hold such heads, narrowest first."""
    if found := [x for x in layouts(arch, dtype) if x.dim >= dim and x.dim_v >= dim_v]:
        return found
    raise ArgumentError(f"no {arch.name} layout holds heads of {dim} and {dim_v}")


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Every kernel that the ops can choose."""
    yield from (MergeSpec(arch=arch.name, dtype=dtype) for dtype in FLOATS.values())
    if may_name(pattern, AttentionSpec.op):
        every = [Features(*flags) for flags in itertools.product((False, True), repeat=4)]
        for dtype, out, features in itertools.product(INPUT_TYPES, FLOATS.values(), every):
            for layout in layouts(arch, dtype):
                yield derive(arch, layout, dtype, out, features, "debug" in pattern)


def _usual(arch: Arch, dtype: DataType, dim: int, **features: bool) -> AttentionSpec:
    layout = covering(arch, dtype, dim, dim)[0]
    return derive(arch, layout, dtype, usual_out(dtype), Features(**features))


def samples(arch: Arch) -> list[Spec]:
    """The plain kernel, the FP8 one, one with every feature, and the merge."""
    return [
        _usual(arch, DataType.bf16, 128),
        _usual(arch, DataType.e4m3, 128),
        _usual(arch, DataType.bf16, 128, **dict.fromkeys(Features._fields, True)),
        MergeSpec(arch=arch.name, dtype=DataType.bf16),
    ]


def catalog(arch: Arch) -> list[Spec]:
    """Every layout plain, and the types and features that common models use."""
    plain = [
        derive(arch, layout, dtype, usual_out(dtype))
        for dtype in (DataType.bf16, DataType.e4m3)
        for layout in layouts(arch, dtype)
    ]
    others = [
        _usual(arch, DataType.f16, 128),
        _usual(arch, DataType.bf16, 64, local=True),
        _usual(arch, DataType.bf16, 128, local=True),
        _usual(arch, DataType.bf16, 256, local=True, softcap=True),
        _usual(arch, DataType.bf16, 128, masked=True),
        *(MergeSpec(arch=arch.name, dtype=dtype) for dtype in FLOATS.values()),
    ]
    return list(dict.fromkeys([*plain, *samples(arch), *others]))
