"""From a target's Marlin layouts to whole specs."""

import dataclasses
import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache

from cutegen.archs import Arch
from cutegen.archs.arch import Feature
from cutegen.archs.marlin import MarlinLayout
from cutegen.core.dtypes import FLOATS, HALVES, DataType, short_name
from cutegen.core.smem import SharedMemoryError
from cutegen.core.spec import Spec, may_name, with_max_stages
from cutegen.emitters import activations, names
from cutegen.emitters.marlin.mma import MmaMarlinSpec
from cutegen.emitters.marlin.packing import FIXED_GROUPS, GROUPS, LOOKUP, ZEROS, Packing
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.marlin.spec import MarlinSpec, token_types
from cutegen.emitters.marlin.wgmma import WgmmaMarlinSpec
from cutegen.emitters.moe.align import AlignSpec
from cutegen.emitters.moe.reduce import SumSpec
from cutegen.emitters.quantize.per_token import PerTokenSpec

INT4 = Packing("int4", 128)
_FLAGS = (False, True)


def _narrowed(
    arch: Arch, layout: MarlinLayout, packing: Packing, use: MarlinVariant
) -> MarlinLayout:
    """Partial sums and lookups take registers, and integer wgmmas have fewer widths."""
    widths = [w for w in layout.widths if w <= 128 or not (use.tokens or packing.lookup)]
    if use.tokens and Feature.WGMMA in arch.features:
        widths = [w for w in widths if w <= 32 or w % 16 == 0]
    return dataclasses.replace(layout, widths=tuple(widths))


def layouts(arch: Arch, packing: Packing, use: MarlinVariant) -> list[MarlinLayout]:
    return [_narrowed(arch, layout, packing, use) for layout in arch.marlin.layouts]


@cache
def derive(
    arch: Arch,
    layout: MarlinLayout,
    dtype: DataType,
    packing: Packing,
    use: MarlinVariant,
    debug: bool = False,
) -> MarlinSpec:
    fields = dataclasses.asdict(_narrowed(arch, layout, packing, use)) | use._asdict()
    kind = WgmmaMarlinSpec if Feature.WGMMA in arch.features else MmaMarlinSpec
    try:
        least = kind(arch=arch.name, debug=debug, dtype=dtype, packing=packing, stages=2, **fields)
    except SharedMemoryError:  # wide formats leave a small target room for fewer tokens
        fewer = tuple(width for width in layout.widths if width <= layout.widths[-1] - 16)
        if not fewer:
            raise
        alike = (
            x for x in arch.marlin.layouts if (x.slabs, x.widths[-1]) == (layout.slabs, fewer[-1])
        )
        smaller = next(alike, dataclasses.replace(layout, widths=fewer))  # a tile has one kernel
        return derive(arch, smaller, dtype, packing, use, debug)
    return with_max_stages(least, least.pipeline, arch.shared_budget(layout.resident_ctas))


def specs(
    arch: Arch, dtype: DataType, packing: Packing, use: MarlinVariant, debug: bool = False
) -> list[MarlinSpec]:
    listed = arch.marlin.layouts
    if use.routing == "direct":  # its tiles have one row
        narrowest = min(listed, key=lambda layout: layout.widths[-1])
        whole_sm = (x for x in listed if x.slabs == 1 and Feature.WGMMA in arch.features)
        listed = (narrowest, *whole_sm)
    return list(dict.fromkeys(derive(arch, x, dtype, packing, use, debug) for x in listed))


def packings() -> list[Packing]:
    integers = itertools.product(("int4", "int8"), GROUPS, ZEROS)
    return [
        *itertools.starmap(Packing, integers),
        *(Packing("fp8", group) for group in GROUPS),
        *(Packing(code, group) for code, size in FIXED_GROUPS.items() for group in (size, LOOKUP)),
    ]


def _uses() -> list[MarlinVariant]:
    """Those of marlin_gemm, marlin_moe_gemm, and both halves of fused_moe."""
    biases = (None, *FLOATS.values())
    uses = [MarlinVariant(bias=bias) for bias in biases]
    uses += [
        MarlinVariant("sorted", False, *each)
        for each in itertools.product(biases, (None, "output"))
    ]
    forms = activations.forms()
    for routing in (("sorted", False), ("direct", False), ("direct", True)):
        for bias in (None, DataType.f32):
            uses.append(MarlinVariant(*routing, bias))
            uses += [MarlinVariant(*routing, bias, w, *a) for w in (None, "input") for a in forms]
    return list(dict.fromkeys(uses))


def _helpers(arch: Arch) -> list[Spec]:
    sums = itertools.product(HALVES, _FLAGS, _FLAGS)
    return [
        *(AlignSpec(arch=arch.name, mapped=m, places=p) for m in _FLAGS for p in _FLAGS),
        *(
            SumSpec(arch=arch.name, dtype=t, weighted=w, places=True)
            for t in HALVES
            for w in _FLAGS
        ),
        *(SumSpec(arch=arch.name, dtype=t, mapped=m, weighted=w) for t, m, w in sums),
        *(ReorderSpec(arch=arch.name, routing=routing) for routing in ("dense", "sorted")),
        *(PerTokenSpec(arch=arch.name, source=x, out=y) for x in HALVES for y in token_types(INT4)),
    ]


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Every kernel that the ops can choose, less most of those that the pattern rules out."""
    yield from _helpers(arch)
    uses, debug, any_tile = _uses(), "debug" in pattern, samples(arch)[0]
    for packing, dtype in itertools.product(packings(), HALVES):
        if may_name(pattern, f"{MarlinSpec.op}_{arch.name}_{packing}_{short_name(dtype)}_"):
            for plain, tokens in itertools.product(uses, (None, *token_types(packing))):
                use = plain._replace(tokens=tokens)
                fields = {"dtype": dtype, "packing": packing, "debug": debug, **use._asdict()}
                if names.may_match(pattern, any_tile, **fields) and any(
                    fnmatchcase(names.name_with(spec, **fields), pattern)
                    for spec in _sized_like(arch, packing, use)
                ):
                    yield from specs(arch, dtype, packing, use, debug)


def _sized_like(arch: Arch, packing: Packing, use: MarlinVariant) -> list[MarlinSpec]:
    """Specs with this use's tiles and stages, which `derive` has cached for many other uses."""
    alike = use._replace(
        mapped=False,
        bias=None,
        row_weight="input" if use.row_weight else None,
        activation="silu" if use.gated else None,
    )
    return specs(arch, DataType.bf16, packing, alike)


def samples(arch: Arch) -> list[Spec]:
    """A narrow tile and a wide one, and the kernels around it."""
    narrow = specs(
        arch, DataType.bf16, INT4, MarlinVariant("direct", activation="silu", gated=True)
    )[0]
    wide = next(s for s in specs(arch, DataType.bf16, INT4, MarlinVariant("sorted")) if s.slabs > 1)
    return [narrow, wide, AlignSpec(arch=arch.name), SumSpec(arch=arch.name, dtype=DataType.bf16)]


def catalog(arch: Arch) -> list[Spec]:
    """A whole int4 layer in bf16, and a dense kernel for each other format and type."""
    gated = MarlinVariant("sorted", activation="silu", gated=True)
    uses = [
        MarlinVariant(),
        MarlinVariant("sorted"),
        gated,
        MarlinVariant("direct"),
        gated._replace(routing="direct"),
    ]
    others = ["int4g32zint", "int4g64zfloat", "int8channel", "fp8g128", "mxfp4", "nvfp4"]
    others += ["int4g1zint", "int4channelzfloat"]
    formats = [(DataType.bf16, Packing.parse(name)) for name in others] + [(DataType.f16, INT4)]
    return [
        *(spec for use in uses for spec in specs(arch, DataType.bf16, INT4, use)),
        *(specs(arch, dtype, packing, MarlinVariant())[0] for dtype, packing in formats),
        *specs(arch, DataType.bf16, INT4, MarlinVariant(tokens=DataType.s8)),
        *(
            specs(arch, DataType.bf16, p, MarlinVariant(tokens=DataType.e4m3))[1]
            for p in (INT4, Packing("mxfp4", 32))
        ),
        *_helpers(arch),
    ]
