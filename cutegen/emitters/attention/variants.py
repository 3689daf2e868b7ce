"""The attention specs, made from a target's tile configs."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.archs.arch import MMA_M
from cutegen.core.dtypes import FLOATS, TYPES_8_BIT, TYPES_16_BIT, DataType, short_name
from cutegen.core.registry import Entry
from cutegen.core.spec import Spec, may_name
from cutegen.emitters import names
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.block_table import BlockTableSpec
from cutegen.emitters.attention.configs import DecodeConfig, PrefillConfig
from cutegen.emitters.attention.decode import DECODE, WARP_ROWS, DecodeSpec, warp_heights
from cutegen.emitters.attention.heads import FEATURES, cache_types
from cutegen.emitters.attention.merge import MergeSpec, StackMergeSpec, merged_types
from cutegen.emitters.attention.prefill import INPUT_TYPES, PREFILL, PrefillSpec
from cutegen.emitters.attention.problem import Features, usual_out

PrefillEntry = Entry[PrefillSpec, PrefillConfig]
DecodeEntry = Entry[DecodeSpec, DecodeConfig]
_EntryT = TypeVar("_EntryT", PrefillEntry, DecodeEntry)


def entries(
    arch: Arch, dtype: DataType, cache: DataType | None = None, native: bool = False
) -> list[PrefillEntry]:
    """Return the prefill configs of the target's default schedules, or of its opt-in ones."""
    found = []
    for schedule, table in PREFILL.on(arch):
        if bool(schedule.opt_in) != native:
            continue
        if dtype == DataType.e4m3 and not schedule.takes_fp8_queries:
            continue
        if cache in TYPES_8_BIT:
            configs = table.eight_bit_cache
        else:
            configs = table.fp8 if dtype == DataType.e4m3 else table.sixteen_bit
        # A page's rows must fill whole swizzle atoms of 128 bytes.
        found += [Entry(schedule, x) for x in configs if cache is None or x.dim % 64 == 0]
    return found


def decode_entries(arch: Arch, cache: DataType) -> list[DecodeEntry]:
    """Return the decode configs of every schedule that has a table for the target."""
    return [
        Entry(schedule, config)
        for schedule, table in DECODE.on(arch)
        for config in (table.eight_bit if cache in TYPES_8_BIT else table.sixteen_bit)
    ]


def decode_shapes(arch: Arch, cache: DataType) -> list[tuple[DecodeEntry, int]]:
    """Return each decode config with each number of rows that its warps can have."""
    return [
        (entry, rows)
        for entry in decode_entries(arch, cache)
        for rows in warp_heights(entry.config.dim, entry.config.dim_v)
    ]


@cache
def derive(
    arch: Arch,
    entry: PrefillEntry,
    dtype: DataType,
    out: DataType,
    features: Features = Features(),  # noqa: B008 (immutable)
    debug: bool = False,
    cache: DataType | None = None,
) -> PrefillSpec:
    config = entry.schedule.fit_config(entry.config, dtype, cache, features)
    fields = dataclasses.asdict(config) | features._asdict()
    del fields["relative_time"]
    return entry.schedule(arch=arch.name, debug=debug, dtype=dtype, out=out, cache=cache, **fields)


@cache
def derive_decode(
    arch: Arch,
    entry: DecodeEntry,
    dtype: DataType,
    cache: DataType,
    out: DataType,
    features: Features = Features(),  # noqa: B008 (immutable)
    debug: bool = False,
    warp_rows: int | None = None,
) -> DecodeSpec:
    config = entry.config
    fields = dataclasses.asdict(config) | features._asdict()
    fields["warp_rows"] = warp_rows = warp_rows or warp_heights(config.dim, config.dim_v)[-1]
    if warp_rows < WARP_ROWS[-1]:  # smaller tiles give more warps a share of the last KV stage
        even = max(config.step_keys // config.consumers, MMA_M)
        fields["tile_keys"] = min(even, config.tile_keys)
    return entry.schedule(arch=arch.name, debug=debug, dtype=dtype, out=out, cache=cache, **fields)


def _holding(listed: Iterable[_EntryT], dim: int, dim_v: int) -> list[_EntryT]:
    found = [x for x in listed if x.config.dim >= dim and x.config.dim_v >= dim_v]
    return sorted(found, key=lambda entry: entry.config.dim + entry.config.dim_v)


def _wide_enough(arch: Arch, listed: Iterable[_EntryT], dim: int, dim_v: int) -> list[_EntryT]:
    if found := _holding(listed, dim, dim_v):
        return found
    raise ArgumentError(f"no {arch.name} tile config holds head dims of {dim} and {dim_v}")


def covering(
    arch: Arch, dtype: DataType, dim: int, dim_v: int, cache: DataType | None = None
) -> list[PrefillEntry]:
    """Return the prefill configs that hold such heads, narrowest first."""
    return _wide_enough(arch, entries(arch, dtype, cache), dim, dim_v)


def covering_native(
    arch: Arch, dtype: DataType, dim: int, dim_v: int, cache: DataType | None = None
) -> list[PrefillEntry]:
    """Return the opt-in prefill configs that hold such heads, if any, narrowest first."""
    return _holding(entries(arch, dtype, cache, native=True), dim, dim_v)


def covering_decode(arch: Arch, cache: DataType, dim: int, dim_v: int) -> list[DecodeEntry]:
    """Return the decode configs that hold such heads, narrowest first."""
    return _wide_enough(arch, decode_entries(arch, cache), dim, dim_v)


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Yield every kernel that the ops can choose, skipping most that the pattern rules out."""
    for dtype in FLOATS.values():
        for merge, out in itertools.product((MergeSpec, StackMergeSpec), merged_types(dtype)):
            yield merge(arch=arch.name, dtype=dtype, out=out)
        yield from (
            AppendSpec(arch=arch.name, dtype=dtype, cache=x) for x in (*TYPES_16_BIT, *TYPES_8_BIT)
        )
    yield AppendSpec(arch=arch.name, dtype=DataType.e4m3, cache=DataType.e4m3)
    yield BlockTableSpec(arch=arch.name)
    switches: Iterable[Any] = itertools.product((False, True), repeat=len(FEATURES))
    every = [Features(*flags) for flags in switches]
    debug = "debug" in pattern
    for dtype, out, features in itertools.product(INPUT_TYPES, FLOATS.values(), every):
        caches = cache_types(dtype)
        # A mask is the only feature that changes more of a config than its sizes.
        alike, fields = Features(masked=features.masked), {"out": out, **features._asdict()}
        if may_name(pattern, f"{PrefillSpec.op}_{arch.name}_{short_name(dtype)}"):
            for kind, native in itertools.product((None, *caches), (False, True)):
                for entry in entries(arch, dtype, kind, native):
                    if features.masked and not entry.schedule.takes_masks:
                        continue
                    plain = derive(arch, entry, dtype, usual_out(dtype), alike, debug, kind)
                    if names.may_match(pattern, plain, **fields):
                        yield derive(arch, entry, dtype, out, features, debug, kind)
        if may_name(pattern, f"{DecodeSpec.op}_{arch.name}_{short_name(dtype)}"):
            for kind in caches:
                for decode, rows in decode_shapes(arch, kind):
                    types = dtype, kind, usual_out(dtype)
                    usual = derive_decode(arch, decode, *types, alike, debug, rows)
                    if names.may_match(pattern, usual, **fields):
                        yield derive_decode(arch, decode, dtype, kind, out, features, debug, rows)


def _usual(
    arch: Arch, dtype: DataType, dim: int, cache: DataType | None = None, **features: Any
) -> PrefillSpec:
    entry = covering(arch, dtype, dim, dim, cache)[0]
    return derive(arch, entry, dtype, usual_out(dtype), Features(**features), False, cache)


def _native(
    arch: Arch, dtype: DataType, dim: int, cache: DataType | None = None, **features: Any
) -> list[PrefillSpec]:
    """Return the first opt-in kernel for such heads, if the target has one."""
    found = covering_native(arch, dtype, dim, dim, cache)
    return [derive(arch, x, dtype, dtype, Features(**features), False, cache) for x in found[:1]]


def _decode(arch: Arch, dtype: DataType, dim: int, cache: DataType, **features: Any) -> DecodeSpec:
    entry = covering_decode(arch, cache, dim, dim)[0]
    return derive_decode(arch, entry, dtype, cache, usual_out(dtype), Features(**features))


def samples(arch: Arch) -> list[Spec]:
    """Return prefill in bf16, in FP8 and with every score option, the merge, and the paged kernels.

    A schedule whose CTAs work in clusters comes last, as does an opt-in one.
    """
    clustered = (x for x in entries(arch, DataType.bf16) if x.schedule.cluster_ctas > 1)
    return [
        _usual(arch, DataType.bf16, 128),
        _usual(arch, DataType.e4m3, 128),
        _usual(arch, DataType.bf16, 128, local=True, masked=True, softcap=True, alibi=True),
        MergeSpec(arch=arch.name, dtype=DataType.bf16),
        _usual(arch, DataType.bf16, 128, DataType.e4m3),
        _decode(arch, DataType.bf16, 128, DataType.bf16),
        AppendSpec(arch=arch.name, dtype=DataType.bf16, cache=DataType.e4m3),
        *(derive(arch, entry, DataType.bf16, DataType.bf16) for entry in clustered),
        *_native(arch, DataType.bf16, 128),
    ]


def catalog(arch: Arch) -> list[Spec]:
    """Return every config with no features, and the dtypes and features of common models."""
    plain = [
        derive(arch, entry, dtype, usual_out(dtype))
        for dtype in (DataType.bf16, DataType.e4m3)
        for entry in entries(arch, dtype)
    ]
    others = [
        _usual(arch, DataType.f16, 128),
        _usual(arch, DataType.bf16, 64, local=True),
        _usual(arch, DataType.bf16, 128, local=True),
        _usual(arch, DataType.bf16, 256, local=True, softcap=True),
        _usual(arch, DataType.bf16, 128, masked=True),
        _usual(arch, DataType.bf16, 128, trimmed=True),
        StackMergeSpec(arch=arch.name, dtype=DataType.f32, out=DataType.bf16),
        *(MergeSpec(arch=arch.name, dtype=dtype) for dtype in FLOATS.values()),
    ]
    listed = [*plain, *samples(arch), *others, *_paged_catalog(arch), *_native_catalog(arch)]
    return list(dict.fromkeys(listed))


def _native_catalog(arch: Arch) -> Iterator[Spec]:
    bf16, f16 = TYPES_16_BIT
    for kind in (None, DataType.e4m3):
        for entry in entries(arch, bf16, kind, native=True):
            yield derive(arch, entry, bf16, bf16, cache=kind)
    yield from _native(arch, bf16, 128, bf16)
    yield from _native(arch, f16, 128, local=True, masked=True, softcap=True, alibi=True)


def _paged_catalog(arch: Arch) -> Iterator[Spec]:
    bf16, f16 = TYPES_16_BIT
    for kind in (bf16, DataType.e4m3):
        for entry in entries(arch, bf16, kind):
            yield derive(arch, entry, bf16, bf16, cache=kind)
        for decode, rows in decode_shapes(arch, kind):
            yield derive_decode(arch, decode, bf16, kind, bf16, warp_rows=rows)
    for dtype, kind in ((f16, f16), (f16, DataType.s8)):
        yield from (make(arch, dtype, 128, kind) for make in (_usual, _decode))
    e4m3 = DataType.e4m3
    yield _usual(arch, e4m3, 128, e4m3)
    for rows in WARP_ROWS:
        decode = covering_decode(arch, e4m3, 128, 128)[0]
        yield derive_decode(arch, decode, e4m3, e4m3, bf16, warp_rows=rows)
    yield _decode(arch, bf16, 64, bf16, local=True)
    yield _decode(arch, bf16, 128, bf16, masked=True)
    yield _decode(arch, bf16, 128, bf16, trimmed=True)
    yield BlockTableSpec(arch=arch.name)
    for dtype, kind in ((bf16, bf16), (f16, f16), (bf16, DataType.s8), (e4m3, e4m3)):
        yield AppendSpec(arch=arch.name, dtype=dtype, cache=kind)
