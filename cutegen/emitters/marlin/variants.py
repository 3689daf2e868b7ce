"""Marlin's specs, made from a target's tile configs."""

import dataclasses
import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache

from cutegen.archs import Arch
from cutegen.core.choice import Machine
from cutegen.core.dtypes import FLOATS, TYPES_16_BIT, DataType, short_name
from cutegen.core.registry import Entry
from cutegen.core.smem import SharedMemoryError
from cutegen.core.spec import Spec, may_name
from cutegen.emitters import activations, names
from cutegen.emitters.marlin import fp4
from cutegen.emitters.marlin.configs import MarlinConfig
from cutegen.emitters.marlin.fp4_quantize import FORMATS, Fp4QuantizeSpec
from cutegen.emitters.marlin.packing import FIXED_GROUPS, GROUPS, LOOKUP, ZEROS, Packing
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.marlin.spec import SCHEDULES, MarlinSpec

INT4 = Packing("int4", 128)
_DENSE = MarlinVariant()

MarlinEntry = Entry[MarlinSpec, MarlinConfig]


def entries(
    arch: Arch, packing: Packing = INT4, variant: MarlinVariant = _DENSE, native: bool = False
) -> list[MarlinEntry]:
    """Return the tile configs of every schedule that serves this kind of call on the target.

    Opt-in schedules count only with `native`.
    """
    found: list[MarlinEntry] = []
    for schedule, _ in SCHEDULES.on(arch):
        if schedule.serves(packing, variant) and (native or not schedule.opt_in):
            configs = schedule.configs_for(arch, packing, variant)
            if variant.routing == "direct":
                configs = schedule.direct_configs(configs)
            found += [Entry(schedule, config) for config in configs]
    return found


@cache
def derive(
    arch: Arch,
    entry: MarlinEntry,
    dtype: DataType,
    packing: Packing,
    variant: MarlinVariant,
    debug: bool = False,
) -> MarlinSpec:
    """Return the spec with as many stages as the config's share of shared memory holds."""
    schedule, config = entry.schedule, entry.config
    fields = dataclasses.asdict(schedule.fit_config(config, packing, variant)) | variant._asdict()
    try:
        least = schedule(
            arch=arch.name, debug=debug, dtype=dtype, packing=packing, stages=2, **fields
        )
    except SharedMemoryError:  # wide formats leave a small target room for fewer tokens
        if (smaller := _with_fewer_tokens(arch, entry)) is None:
            raise
        return derive(arch, smaller, dtype, packing, variant, debug)
    return least.with_max_stages(arch.shared_budget(config.resident_ctas))


def _with_fewer_tokens(arch: Arch, entry: MarlinEntry) -> MarlinEntry | None:
    """Return the config with 16 fewer tokens.

    If the table already has that tile shape, its config is used, since both would get one name.
    """
    config = entry.config
    widths = tuple(width for width in config.widths if width <= config.widths[-1] - 16)
    if not widths:
        return None
    listed = SCHEDULES.table(entry.schedule, arch).configs
    same_tile = (x for x in listed if (x.sub_tiles, x.widths[-1]) == (config.sub_tiles, widths[-1]))
    return Entry(entry.schedule, next(same_tile, dataclasses.replace(config, widths=widths)))


def specs(
    arch: Arch,
    dtype: DataType,
    packing: Packing,
    variant: MarlinVariant,
    debug: bool = False,
    native: bool = False,
) -> list[MarlinSpec]:
    listed = entries(arch, packing, variant, native)
    return list(dict.fromkeys(derive(arch, x, dtype, packing, variant, debug) for x in listed))


def allowed(
    machine: Machine, dtype: DataType, packing: Packing, variant: MarlinVariant
) -> list[MarlinSpec]:
    """Return the kernels that a layer can need on this machine."""
    found = specs(machine.arch, dtype, packing, variant, native=bool(machine.native))
    return [spec for spec in found if machine.allows(spec)]


def packings() -> list[Packing]:
    integers = itertools.product(("int4", "int8"), GROUPS, ZEROS)
    return [
        *itertools.starmap(Packing, integers),
        *(Packing("fp8", group) for group in GROUPS),
        *(Packing(code, group) for code, size in FIXED_GROUPS.items() for group in (size, LOOKUP)),
    ]


def _call_variants(pattern: str = "") -> list[MarlinVariant]:
    """Return the variants of marlin_gemm, marlin_moe_gemm, and the layers' two GEMMs."""
    biases = (None, *FLOATS.values())
    found = [MarlinVariant(bias=bias) for bias in biases]
    for bias, row_weight in itertools.product(biases, (None, "output")):
        found.append(MarlinVariant("sorted", bias=bias, row_weight=row_weight))
    routings = ("dense", False), ("sorted", False), ("direct", False), ("direct", True)
    for (routing, mapped), bias in itertools.product(routings, (None, DataType.f32)):
        down = MarlinVariant(routing, mapped, bias)
        found.append(down)
        found += [
            down._replace(row_weight=row_weight, activation=activation, gated=gated)
            for row_weight in ((None,) if routing == "dense" else (None, "input"))
            for activation, gated in activations.forms(pattern)
        ]
    return list(dict.fromkeys(found))


def _reorders(arch: Arch) -> list[Spec]:
    return [ReorderSpec(arch=arch.name, routing=routing) for routing in ("dense", "sorted")]


def _quantizers(arch: Arch) -> list[Fp4QuantizeSpec]:
    """Return the FP4 quantizers. Only a target with W4A4 kernels packs its activations."""
    forms = (False, True) if arch.name in fp4.TABLES else (False,)
    return [
        Fp4QuantizeSpec(arch=arch.name, source=source, format=format, packed=packed)
        for source, format, packed in itertools.product(TYPES_16_BIT, FORMATS, forms)
    ]


def _activation_dtypes(arch: Arch, packing: Packing) -> list[DataType | None]:
    schedules = [schedule for schedule, _ in SCHEDULES.on(arch)]
    dtypes = None, DataType.s8, DataType.e4m3, DataType.e2m1
    return [x for x in dtypes if any(schedule.multiplies(packing, x) for schedule in schedules)]


def _fp4_specs(arch: Arch, packing: Packing, activation_dtype: DataType) -> list[MarlinSpec]:
    """Return the dense kernels that multiply these codes as they are, if the target has any."""
    variant = MarlinVariant(activation_dtype=activation_dtype)
    found = specs(arch, DataType.bf16, packing, variant, native=True)
    return [spec for spec in found if isinstance(spec, fp4.Fp4MarlinSpec)]


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Yield every kernel that the ops can choose, skipping most that the pattern rules out."""
    yield from (*_reorders(arch), *_quantizers(arch))
    plain_variants, debug = _call_variants(pattern), "debug" in pattern
    examples = specs(arch, DataType.bf16, INT4, _DENSE) + _fp4_specs(arch, fp4.NVFP4, DataType.e4m3)
    one_per_schedule = {type(x): x for x in examples}
    for packing, dtype in itertools.product(packings(), TYPES_16_BIT):
        if not may_name(pattern, f"{MarlinSpec.op}_{arch.name}_{packing}_{short_name(dtype)}_"):
            continue
        for plain, tokens in itertools.product(plain_variants, _activation_dtypes(arch, packing)):
            variant = plain._replace(activation_dtype=tokens)
            fields = {"dtype": dtype, "packing": packing, "debug": debug, **variant._asdict()}
            if not any(names.may_match(pattern, x, **fields) for x in one_per_schedule.values()):
                continue
            sized = _sized_like(arch, packing, variant)
            if any(fnmatchcase(names.name_with(spec, **fields), pattern) for spec in sized):
                yield from specs(arch, dtype, packing, variant, debug, native=True)


def _sized_like(arch: Arch, packing: Packing, variant: MarlinVariant) -> list[MarlinSpec]:
    """Return specs with this variant's tiles and stages, which many variants share in the cache."""
    alike = variant._replace(
        mapped=False,
        bias=None,
        row_weight="input" if variant.row_weight else None,
        activation="silu" if variant.gated else None,
    )
    return specs(arch, DataType.bf16, packing, alike, native=True)


def samples(arch: Arch) -> list[Spec]:
    """Return a narrow tile under direct routing, a wide sorted one, and any other schedule."""
    gate_up = MarlinVariant("direct", activation="silu", gated=True)
    narrow = min(specs(arch, DataType.bf16, INT4, gate_up), key=lambda s: (s.tile_n, s.tile_m))
    wide = next(
        s for s in specs(arch, DataType.bf16, INT4, MarlinVariant("sorted")) if s.sub_tiles > 1
    )
    dense = (s for s in specs(arch, DataType.bf16, INT4, _DENSE) if type(s) is not type(wide))
    w4a4 = _fp4_specs(arch, fp4.NVFP4, DataType.e2m1)[:1]
    quantizers = [x for x in _quantizers(arch) if x.packed and x.format == "nvfp4"][:1]
    return [narrow, wide, *itertools.islice(dense, 1), *w4a4, *quantizers]


def catalog(arch: Arch) -> list[Spec]:
    """Return an int4 layer's GEMMs in bf16, and a dense kernel for each other format and dtype."""
    bf16, dense = DataType.bf16, MarlinVariant()
    layer = [dense]
    for routing in ("sorted", "direct"):
        layer += [MarlinVariant(routing), MarlinVariant(routing, activation="silu", gated=True)]
    others = ["int4g32zint", "int4g64zfloat", "int8channel", "fp8g128", "mxfp4", "nvfp4"]
    others += ["mxfp8", "int4g1zint", "int4channelzfloat"]
    formats = [(bf16, Packing.parse(name)) for name in others] + [(DataType.f16, INT4)]
    fp8 = MarlinVariant(activation_dtype=DataType.e4m3)
    return [
        *(spec for variant in layer for spec in specs(arch, bf16, INT4, variant)),
        *(specs(arch, dtype, packing, dense)[0] for dtype, packing in formats),
        specs(arch, bf16, INT4, MarlinVariant(activation="silu", gated=True))[-1],
        *specs(arch, bf16, INT4, MarlinVariant(activation_dtype=DataType.s8)),
        *(specs(arch, bf16, packing, fp8)[1] for packing in (INT4, Packing("mxfp4", 32))),
        *_fp4_catalog(arch),
        *_reorders(arch),
    ]


def _fp4_catalog(arch: Arch) -> list[Spec]:
    """Return each FP4 schedule's widest tile for each pair of formats, and the quantizers."""
    pairs = itertools.product((fp4.MXFP4, fp4.NVFP4), (DataType.e4m3, DataType.e2m1))
    gemms = (x for pair in pairs for x in _fp4_specs(arch, *pair) if x.tile_m == 64)
    return [*gemms, *(x for x in _quantizers(arch) if x.source is DataType.bf16)]
