"""The registry's record of the mixture-of-experts kernels."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.archs import Arch
from cutegen.core.choice import Machine
from cutegen.core.dtypes import TYPES_16_BIT, DataType
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import grouped_variants
from cutegen.emitters.gemm.problem import GroupedVariant
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.moe import choose, variants
from cutegen.emitters.moe.align import AlignSpec
from cutegen.emitters.moe.expert_gemm import EXPERT_GEMM
from cutegen.emitters.moe.problem import ExpertProblem, ExpertVariant
from cutegen.emitters.moe.reduce import SumSpec
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.emitters.quantize.per_token import PerTokenSpec

if TYPE_CHECKING:
    from cutegen.model.layers import Experts

_FLAGS = (False, True)


def _variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    for mapped, places in itertools.product(_FLAGS, _FLAGS):
        yield AlignSpec(arch=arch.name, mapped=mapped, places=places)
    for dtype, weighted in itertools.product(TYPES_16_BIT, _FLAGS):
        yield SumSpec(arch=arch.name, dtype=dtype, weighted=weighted, places=True)
    for dtype, mapped, weighted in itertools.product(TYPES_16_BIT, _FLAGS, _FLAGS):
        yield SumSpec(arch=arch.name, dtype=dtype, mapped=mapped, weighted=weighted)


def _samples(arch: Arch) -> list[Spec]:
    return [AlignSpec(arch=arch.name), SumSpec(arch=arch.name, dtype=DataType.bf16)]


def _layer_kernels(layer: "Experts", machine: Machine) -> Iterator[Spec]:
    arch = machine.arch
    if layer.plain or layer.w8a8_dtype:
        yield from _gathered_kernels(layer, machine, layer.w8a8_dtype or layer.dtype)
    elif not layer.blockwise:
        yield from _routing_kernels(layer, arch, places=False)
        yield from _marlin_kernels(layer, machine)
    else:
        yield from _routing_kernels(layer, arch, places=True)
        yield from _fp8_kernels(layer, arch, bool(machine.native))
        if variants.takes_block_scales(arch, layer.bias, layer.on_input):
            yield from _gathered_kernels(layer, machine, DataType.e4m3, blockwise=True)


def _routing_kernels(layer: "Experts", arch: Arch, places: bool) -> Iterator[Spec]:
    yield AlignSpec(arch=arch.name, mapped=layer.mapped, places=places)
    yield SumSpec(
        arch=arch.name,
        dtype=layer.dtype,
        mapped=layer.mapped and not places,
        weighted=not layer.on_input,
        places=places,
    )


def _gathered_kernels(
    layer: "Experts", machine: Machine, operand: DataType, blockwise: bool = False
) -> Iterator[Spec]:
    arch = machine.arch
    yield from _routing_kernels(layer, arch, places=False)
    gemms = variants.layer_variants(layer.dtype, operand, layer.activation, layer.gated, blockwise)
    power_of_two, limit = layer.up.scheme.power_of_two, layer.up.scheme.amax_limit
    yield from variants.layer_kernels(
        arch, *gemms, blockwise and power_of_two, limit is not None, bool(machine.native)
    )


def _fp8_kernels(layer: "Experts", arch: Arch, native: bool) -> Iterator[Spec]:
    power_of_two = layer.up.scheme.power_of_two
    yield QuantizeSpec(
        arch=arch.name,
        source=layer.dtype,
        block_rows=1,
        power_of_two=power_of_two,
        routed=True,
        weighted=layer.on_input,
    )
    down = GroupedVariant("offsets", layer.dtype, layer.bias_dtype)
    gate_up = down._replace(
        out=DataType.e4m3, activation=layer.activation, gated=layer.gated, power_of_two=power_of_two
    )
    for variant in (gate_up, down):
        yield from grouped_variants.specs(arch, variant, native=native)


def _marlin_kernels(layer: "Experts", machine: Machine) -> Iterator[Spec]:
    arch = machine.arch
    if rounded := layer.activation_dtype:
        yield PerTokenSpec(arch=arch.name, source=layer.dtype, out=rounded)
    for routing, mapped in (("sorted", False), ("direct", layer.mapped)):
        down = MarlinVariant(routing, mapped, layer.bias_dtype, activation_dtype=rounded)
        gate_up = down._replace(
            row_weight="input" if layer.on_input else None,
            activation=layer.activation,
            gated=layer.gated,
        )
        for weight, variant in ((layer.up, gate_up), (layer.down, down)):
            for packing in weight.packings():
                yield from marlin.allowed(machine, layer.dtype, packing, variant)
    if layer.up.reorders or layer.down.scheme.ordered:
        yield ReorderSpec(arch=arch.name, routing="sorted")


MOE = Family(
    name="moe",
    catalog=_variants,
    samples=_samples,
    variants=_variants,
    layer_kernels={"experts": _layer_kernels},
)


def _explain(operand: DataType | None, options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain a down GEMM, whose rows are the assignments of `m` tokens."""
    if options.accumulate or options.out not in TYPES_16_BIT:
        raise ArgumentError("an expert layer has no --accumulate, and --out-dtype must be 16-bit")
    m, n, k = (as_int(name, getattr(options, name), minimum=1) for name in ("m", "n", "k"))
    variant = ExpertVariant(operand or options.out, options.out)
    problem = ExpertProblem(options.experts, options.experts, m * options.top_k, n, k, variant)
    (blocked,) = choose.with_block_rows([problem], machine, None)
    return Explanation(blocked, choose.ranked(blocked, machine))


EXPERT_GEMMS = Family(
    name="expert_gemm",
    schedules=[EXPERT_GEMM],
    catalog=variants.catalog,
    samples=variants.samples,
    variants=variants.variants,
    explain={
        "experts": partial(_explain, None),
        "experts_fp8": partial(_explain, DataType.e4m3),
        "experts_int8": partial(_explain, DataType.s8),
    },
)
