"""The registry's record of the fused kernels."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cutegen.archs import Arch
from cutegen.core.choice import Machine
from cutegen.core.dtypes import FLOATS, TYPES_8_BIT, TYPES_16_BIT, DataType
from cutegen.core.registry import Family
from cutegen.core.spec import Spec, may_name
from cutegen.emitters import activations
from cutegen.emitters.fusion import activate, norm, router, rows
from cutegen.emitters.fusion.activate import ActivateSpec
from cutegen.emitters.fusion.heads import DEPTHS, HeadsSpec
from cutegen.emitters.fusion.norm import NormSpec
from cutegen.emitters.fusion.rope import WIDEST_HEAD, RopeAppendSpec, RopeLatentSpec
from cutegen.emitters.fusion.router import LANE_EXPERTS, LogitsSpec, SelectSpec
from cutegen.emitters.fusion.rows import BLOCKS, PLAIN, Form
from cutegen.emitters.gemm import grouped_variants
from cutegen.emitters.gemm.problem import GroupedVariant
from cutegen.emitters.latent.records import PACKED, RECORDS, Record, plain
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.quantize.blockwise import QuantizeSpec

if TYPE_CHECKING:
    from cutegen.model.layers import Attention, Latent, Mlp, Norm

_BF16, _F16, _F32, _E4M3 = DataType.bf16, DataType.f16, DataType.f32, DataType.e4m3


def _norm(arch: Arch, dtype: DataType, form: Form, runs: int, experts: int | None = None) -> Spec:
    return NormSpec(arch=arch.name, dtype=dtype, **form._asdict(), runs=runs, lane_experts=experts)


def _logits(arch: Arch, dtype: DataType) -> list[Spec]:
    return [LogitsSpec(arch=arch.name, dtype=dtype, **x._asdict()) for x in router.LOGITS_CONFIGS]


def _ropes(arch: Arch, dtype: DataType, cache: DataType) -> list[Spec]:
    return [
        RopeAppendSpec(arch=arch.name, dtype=dtype, cache=cache, table=x) for x in (dtype, _F32)
    ]


def _latent_ropes(arch: Arch, dtype: DataType, record: Record) -> list[Spec]:
    fields: dict[str, Any] = {"arch": arch.name, "dtype": dtype, "record": record}
    return [RopeLatentSpec(**fields, table=x) for x in (dtype, _F32)]


def _heads(arch: Arch, dtype: DataType) -> list[Spec]:
    return [HeadsSpec(arch=arch.name, dtype=dtype, depth=x) for x in DEPTHS]


def _variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    for source, capacity in itertools.product(FLOATS.values(), LANE_EXPERTS):
        yield SelectSpec(arch=arch.name, source=source, lane_experts=capacity)
    for dtype in TYPES_16_BIT:
        yield from (*_logits(arch, dtype), *_heads(arch, dtype))
        for cache in (dtype, *TYPES_8_BIT):
            yield from _ropes(arch, dtype, cache)
        for record in (x for x in RECORDS if dtype in x.float_dtypes):
            yield from _latent_ropes(arch, dtype, record)
        if may_name(pattern, NormSpec.op):
            plain_norms = itertools.product(rows.FORMS, rows.RUN_COUNTS)
            routed = itertools.product(rows.FORMS, norm.ROUTED_RUN_COUNTS, LANE_EXPERTS)
            yield from (_norm(arch, dtype, *each) for each in (*plain_norms, *routed))
        if may_name(pattern, ActivateSpec.op):
            for form, (name, gated) in itertools.product(
                rows.FORMS[1:], activations.forms(pattern)
            ):
                yield from activate.specs(arch.name, dtype, form, name, gated, rows.RUN)


def _samples(arch: Arch) -> list[Spec]:
    """Return the kernels of a layer like DeepSeek-V3's, and the ordinary cache's."""
    return [
        _norm(arch, _BF16, BLOCKS, 4, 8),
        _logits(arch, _BF16)[1],
        SelectSpec(arch=arch.name, source=_F32, lane_experts=8),
        _ropes(arch, _BF16, _BF16)[0],
        _latent_ropes(arch, _BF16, plain(_BF16, 576))[0],
        _heads(arch, _BF16)[-1],
        *activate.specs(arch.name, _BF16, BLOCKS, "silu", True, rows.RUN),
    ]


def _catalog(arch: Arch) -> list[Spec]:
    """Return the samples, each other form and dtype once, and the kernels with most registers."""
    fp8_rows, int8_rows = rows.ROW_SCALED
    return [
        *_samples(arch),
        _norm(arch, _BF16, PLAIN, 1),
        _norm(arch, _F16, int8_rows, norm.ROUTED_RUN_COUNTS[-1], LANE_EXPERTS[-1]),
        _norm(arch, _BF16, fp8_rows, rows.RUN_COUNTS[-1]),
        *_logits(arch, _F16)[::2],
        _ropes(arch, _F16, _E4M3)[1],
        _latent_ropes(arch, _BF16, PACKED["deepseek_v32"])[1],
        _heads(arch, _F16)[0],
        *activate.specs(arch.name, _F16, fp8_rows, "gelu", True, rows.MOST_COLUMNS),
    ]


def _form(blockwise: bool, w8a8_dtype: DataType | None) -> Form:
    return BLOCKS if blockwise else Form(w8a8_dtype)


def _norm_kernels(layer: "Norm", machine: Machine) -> Iterator[Spec]:
    arch, form = machine.arch, _form(layer.blockwise, layer.w8a8_dtype)
    if layer.columns % rows.RUN or layer.columns > rows.MOST_COLUMNS:
        return
    runs = rows.run_counts(layer.columns)[0]
    yield _norm(arch, layer.dtype, form, runs)
    if layer.experts and (capacities := router.lane_experts(layer.experts, layer.groups)):
        if runs in norm.ROUTED_RUN_COUNTS:
            yield _norm(arch, layer.dtype, form, runs, capacities[0])
        yield from _logits(arch, layer.dtype)
        for source in (layer.dtype, _F32):
            yield SelectSpec(arch=arch.name, source=source, lane_experts=capacities[0])
        if form.blockwise:
            yield QuantizeSpec(arch=arch.name, source=_E4M3, block_rows=1, routed=True)


def _mlp_kernels(layer: "Mlp", machine: Machine) -> Iterator[Spec]:
    """Yield what fused_mlp needs beside the kernels of its two linear layers."""
    arch, up, columns = machine.arch, layer.up, layer.up.n // 2
    if up.marlin:
        variant = MarlinVariant(
            activation=layer.activation, gated=True, activation_dtype=up.activation_dtype
        )
        for packing in up.packings():
            yield from marlin.allowed(machine, layer.dtype, packing, variant)
    elif up.blockwise or columns <= rows.MOST_COLUMNS:
        form = _form(up.blockwise, up.w8a8_dtype)
        yield activate.specs(arch.name, layer.dtype, form, layer.activation, True, columns)[0]
    if up.blockwise:
        fused = GroupedVariant(
            "offsets", _E4M3, None, layer.activation, True, up.scheme.power_of_two
        )
        yield from grouped_variants.specs(arch, fused, native=bool(machine.native))


def _attention_kernels(layer: "Attention", machine: Machine) -> list[Spec]:
    fits = max(layer.dim, layer.dim_v) <= WIDEST_HEAD
    return _ropes(machine.arch, layer.dtype, layer.cache) if fits else []


def _latent_kernels(layer: "Latent", machine: Machine) -> list[Spec]:
    arch, dtype = machine.arch, layer.dtype
    return [*_latent_ropes(arch, dtype, layer.record), *_heads(arch, dtype)]


FUSION = Family(
    name="fusion",
    catalog=_catalog,
    samples=_samples,
    variants=_variants,
    layer_kernels={
        "norm": _norm_kernels,
        "mlp": _mlp_kernels,
        "attention": _attention_kernels,
        "latent": _latent_kernels,
    },
)
