"""The registry's record of the quantizers."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cutegen.archs import Arch
from cutegen.core.choice import Machine
from cutegen.core.dtypes import FLOATS, TYPES_16_BIT, DataType
from cutegen.core.registry import Family
from cutegen.core.spec import Spec, may_name
from cutegen.emitters.quantize.blockwise import BLOCK_ROWS, QuantizeSpec
from cutegen.emitters.quantize.per_token import RANGES, PerTokenSpec
from cutegen.emitters.quantize.scaled import ScaledQuantizeSpec

if TYPE_CHECKING:
    from cutegen.model.layers import Indexer, Linear

_FLAGS = (False, True)


def _blockwise(arch: Arch) -> Iterator[QuantizeSpec]:
    options = itertools.product(FLOATS.values(), BLOCK_ROWS, _FLAGS, (True, False))
    for source, rows, power_of_two, aligned in options:
        yield QuantizeSpec(
            arch=arch.name,
            source=source,
            block_rows=rows,
            power_of_two=power_of_two,
            aligned=aligned,
        )
    for source, power_of_two, weighted in itertools.product(TYPES_16_BIT, _FLAGS, _FLAGS):
        yield QuantizeSpec(
            arch=arch.name,
            source=source,
            block_rows=1,
            power_of_two=power_of_two,
            routed=True,
            weighted=weighted,
        )
    for weighted in _FLAGS:
        yield QuantizeSpec(
            arch=arch.name, source=DataType.e4m3, block_rows=1, routed=True, weighted=weighted
        )


def _per_token(arch: Arch) -> list[PerTokenSpec]:
    sources = {PerTokenSpec: TYPES_16_BIT, ScaledQuantizeSpec: tuple(FLOATS.values())}
    return [
        kind(arch=arch.name, source=source, out=out)
        for kind, dtypes in sources.items()
        for source, out in itertools.product(dtypes, RANGES)
    ]


def _variants(arch: Arch, pattern: str) -> list[Spec]:
    blockwise = _blockwise(arch) if may_name(pattern, QuantizeSpec.op) else ()
    return [*blockwise, *_per_token(arch)]


def _catalog(arch: Arch) -> list[Spec]:
    """Return each dtype and block shape with no options, and each single option on bf16."""

    def is_listed(spec: QuantizeSpec) -> bool:
        options = sum([spec.power_of_two, not spec.aligned, spec.weighted])
        return options <= (1 if spec.source == DataType.bf16 else 0)

    return [*filter(is_listed, _blockwise(arch)), *_per_token(arch)]


def _samples(arch: Arch) -> list[Spec]:
    return [QuantizeSpec(arch=arch.name, source=DataType.bf16, block_rows=n) for n in BLOCK_ROWS]


def _linear_kernels(layer: "Linear", machine: Machine) -> Iterator[Spec]:
    if rounded := layer.weight.activation_dtype:
        yield PerTokenSpec(arch=machine.arch.name, source=layer.dtype, out=rounded)
    if operand := layer.weight.w8a8_dtype:
        yield ScaledQuantizeSpec(arch=machine.arch.name, source=layer.dtype, out=operand)
    if not layer.weight.blockwise:
        return
    for aligned in (True, False):
        yield QuantizeSpec(
            arch=machine.arch.name,
            source=layer.dtype,
            block_rows=1,
            power_of_two=layer.weight.scheme.power_of_two,
            aligned=aligned,
        )


def _indexer_kernels(layer: "Indexer", machine: Machine) -> list[Spec]:
    """Return the quantizers of the indexer's queries, whose scales may be powers of two."""
    return [
        QuantizeSpec(arch=machine.arch.name, source=layer.dtype, block_rows=1, power_of_two=x)
        for x in _FLAGS
    ]


QUANTIZE = Family(
    name="quantize",
    catalog=_catalog,
    samples=_samples,
    variants=_variants,
    layer_kernels={"linear": _linear_kernels, "indexer": _indexer_kernels},
)
