"""From a target's attention layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.archs.arch import MMA_M, Feature
from cutegen.archs.attention import DecodeLayout, PrefillLayout, WarpLayout
from cutegen.core.dtypes import FLOATS, HALVES, DataType, short_name
from cutegen.core.spec import Spec, may_name
from cutegen.emitters import names
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.decode import WARP_ROWS, DecodeSpec
from cutegen.emitters.attention.heads import BYTES
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.emitters.attention.prefill import INPUT_TYPES, PrefillSpec
from cutegen.emitters.attention.prefill_mma import MmaCpAsyncPrefillSpec, MmaTmaPrefillSpec
from cutegen.emitters.attention.prefill_wgmma import WgmmaPrefillSpec
from cutegen.emitters.attention.problem import Features

_Layout = TypeVar("_Layout", PrefillLayout, DecodeLayout)


def layouts(arch: Arch, dtype: DataType, cache: DataType | None = None) -> list[PrefillLayout]:
    """Pages land in panels of 128 bytes."""
    menu = arch.attention
    listed = menu.widened if cache in BYTES else menu.fp8 if dtype == DataType.e4m3 else menu.halves
    return [layout for layout in listed if not (cache and layout.dim % 64)]


def decode_layouts(arch: Arch, cache: DataType) -> tuple[DecodeLayout, ...]:
    menu = arch.attention
    return menu.decode_bytes if cache in BYTES else menu.decode_halves


def usual_out(dtype: DataType) -> DataType:
    return DataType.bf16 if dtype == DataType.e4m3 else dtype


@cache
def derive(
    arch: Arch,
    layout: PrefillLayout,
    dtype: DataType,
    out: DataType,
    features: Features = Features(),  # noqa: B008 (immutable)
    debug: bool = False,
    cache: DataType | None = None,
) -> PrefillSpec:
    """Features take registers and shared memory, which the layout gives up for them."""
    kind: type[PrefillSpec] = WgmmaPrefillSpec
    if isinstance(layout, WarpLayout):
        kind = MmaTmaPrefillSpec if Feature.TMA in arch.features else MmaCpAsyncPrefillSpec
        layout = _lightened(layout, features, cache is not None)
    elif features.masked:
        keys = 128 if layout.dim <= 128 and dtype != DataType.e4m3 and cache not in BYTES else 64
        queries = "single" if layout.queries == "single" else "double"
        layout = dataclasses.replace(
            layout, warpgroups=2, stages=2, block_keys=keys, queries=queries
        )
    fields = dataclasses.asdict(layout) | features._asdict()
    del fields["cost"]
    return kind(arch=arch.name, debug=debug, dtype=dtype, out=out, cache=cache, **fields)


def _lightened(layout: WarpLayout, features: Features, paged: bool) -> WarpLayout:
    if features.masked:
        stages = max(layout.stages // 2, 1)
        keys = min(layout.block_keys, 64 if layout.dim <= 128 else 32)
        return dataclasses.replace(layout, warp_rows=16, block_keys=keys, stages=stages)
    if layout.warp_rows * layout.block_keys <= 1024:
        return layout
    if features.softcap or features.alibi:
        return dataclasses.replace(layout, block_keys=layout.block_keys // 2)
    if paged and layout.stages == 1:  # finding pages beside a block's weights would spill
        return dataclasses.replace(layout, block_keys=layout.block_keys // 2, stages=2)
    return layout


@cache
def derive_decode(
    arch: Arch,
    layout: DecodeLayout,
    dtype: DataType,
    cache: DataType,
    out: DataType,
    features: Features = Features(),  # noqa: B008 (immutable)
    debug: bool = False,
    warp_rows: int = WARP_ROWS[-1],
) -> DecodeSpec:
    fields = dataclasses.asdict(layout) | features._asdict()
    fields["warp_rows"] = warp_rows
    if warp_rows < WARP_ROWS[-1]:  # smaller tiles give more warps a share of a last step
        even = max(layout.step_keys // layout.consumers, MMA_M)
        fields["tile_keys"] = min(even, layout.tile_keys)
    return DecodeSpec(arch=arch.name, debug=debug, dtype=dtype, out=out, cache=cache, **fields)


def _holding(arch: Arch, listed: Iterable[_Layout], dim: int, dim_v: int) -> list[_Layout]:
    if found := [x for x in listed if x.dim >= dim and x.dim_v >= dim_v]:
        return found
    raise ArgumentError(f"no {arch.name} layout holds heads of {dim} and {dim_v}")


def covering(
    arch: Arch, dtype: DataType, dim: int, dim_v: int, cache: DataType | None = None
) -> list[PrefillLayout]:
    """The layouts that hold such heads, narrowest first."""
    return _holding(arch, layouts(arch, dtype, cache), dim, dim_v)


def covering_decode(arch: Arch, cache: DataType, dim: int, dim_v: int) -> list[DecodeLayout]:
    return _holding(arch, decode_layouts(arch, cache), dim, dim_v)


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Every kernel that the ops can choose, less most of those that the pattern rules out."""
    for dtype in FLOATS.values():
        yield MergeSpec(arch=arch.name, dtype=dtype)
        yield from (AppendSpec(arch=arch.name, dtype=dtype, cache=x) for x in (*HALVES, *BYTES))
    every = [Features(*flags) for flags in itertools.product((False, True), repeat=4)]
    debug = "debug" in pattern
    for dtype, out, features in itertools.product(INPUT_TYPES, FLOATS.values(), every):
        caches = (dtype, *BYTES) if dtype in HALVES else ()
        # Of the features, only a mask changes more of a layout than its sizes.
        alike, fields = Features(masked=features.masked), {"out": out, **features._asdict()}
        if may_name(pattern, f"{PrefillSpec.op}_{arch.name}_{short_name(dtype)}"):
            for kind in (None, *caches):
                for layout in layouts(arch, dtype, kind):
                    plain = derive(arch, layout, dtype, usual_out(dtype), alike, debug, kind)
                    if names.may_match(pattern, plain, **fields):
                        yield derive(arch, layout, dtype, out, features, debug, kind)
        if may_name(pattern, f"{DecodeSpec.op}_{arch.name}_{short_name(dtype)}"):
            for kind in caches:
                for shape, rows in itertools.product(decode_layouts(arch, kind), WARP_ROWS):
                    usual = derive_decode(arch, shape, dtype, kind, dtype, alike, debug, rows)
                    if names.may_match(pattern, usual, **fields):
                        yield derive_decode(arch, shape, dtype, kind, out, features, debug, rows)


def _usual(
    arch: Arch, dtype: DataType, dim: int, cache: DataType | None = None, **features: bool
) -> PrefillSpec:
    layout = covering(arch, dtype, dim, dim, cache)[0]
    return derive(arch, layout, dtype, usual_out(dtype), Features(**features), False, cache)


def _decode(arch: Arch, dtype: DataType, dim: int, cache: DataType, **features: bool) -> DecodeSpec:
    layout = covering_decode(arch, cache, dim, dim)[0]
    return derive_decode(arch, layout, dtype, cache, dtype, Features(**features))


def samples(arch: Arch) -> list[Spec]:
    """The plain kernel, the FP8 one, one with every feature, the merge, and the paged ones."""
    return [
        _usual(arch, DataType.bf16, 128),
        _usual(arch, DataType.e4m3, 128),
        _usual(arch, DataType.bf16, 128, **dict.fromkeys(Features._fields, True)),
        MergeSpec(arch=arch.name, dtype=DataType.bf16),
        _usual(arch, DataType.bf16, 128, DataType.e4m3),
        _decode(arch, DataType.bf16, 128, DataType.bf16),
        AppendSpec(arch=arch.name, dtype=DataType.bf16, cache=DataType.e4m3),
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
    return list(dict.fromkeys([*plain, *samples(arch), *others, *_paged_catalog(arch)]))


def _paged_catalog(arch: Arch) -> Iterator[Spec]:
    bf16, f16 = HALVES
    for kind in (bf16, DataType.e4m3):
        for layout in layouts(arch, bf16, kind):
            yield derive(arch, layout, bf16, bf16, cache=kind)
        for shape, rows in itertools.product(decode_layouts(arch, kind), WARP_ROWS):
            yield derive_decode(arch, shape, bf16, kind, bf16, warp_rows=rows)
    for dtype, kind in ((f16, f16), (f16, DataType.s8)):
        yield from (make(arch, dtype, 128, kind) for make in (_usual, _decode))
    yield _decode(arch, bf16, 64, bf16, local=True)
    yield _decode(arch, bf16, 128, bf16, masked=True)
    for dtype, kind in ((bf16, bf16), (f16, f16), (bf16, DataType.s8)):
        yield AppendSpec(arch=arch.name, dtype=dtype, cache=kind)
