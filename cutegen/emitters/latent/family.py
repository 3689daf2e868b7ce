"""The registry's record of latent attention."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.core.choice import Machine
from cutegen.core.dtypes import FLOATS, TYPES_16_BIT, DataType
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec, may_name
from cutegen.emitters.latent import choose
from cutegen.emitters.latent.copies import AppendLatentSpec, GatherLatentSpec
from cutegen.emitters.latent.records import PACKED, RECORDS, VALUE_DIMS, Record, plain
from cutegen.emitters.latent.schedules import specs
from cutegen.emitters.latent.spec import LATENT, LatentSpec

if TYPE_CHECKING:
    from cutegen.model.layers import Latent

_BF16, _F16, _E4M3 = DataType.bf16, DataType.f16, DataType.e4m3


def _variants(arch: Arch, pattern: str) -> Iterator[Spec]:
    for record in RECORDS:
        if may_name(pattern, LatentSpec.op):
            for dtype, out in itertools.product(record.query_dtypes, FLOATS.values()):
                yield from specs(arch, dtype, record, out, "debug" in pattern)
        for kind in (AppendLatentSpec, GatherLatentSpec):
            if may_name(pattern, kind.op):
                yield from (
                    kind(arch=arch.name, dtype=x, record=record) for x in record.float_dtypes
                )


def _catalog(arch: Arch) -> list[Spec]:
    """Return each format, width, query type and row block at least once."""
    return [
        specs(arch, _BF16, plain(_BF16, 576), _BF16)[-1],
        specs(arch, _F16, plain(_F16, 320), _F16)[0],
        *(x for x in specs(arch, _BF16, plain(_BF16, 512), _BF16) if x.for_prefill),
        specs(arch, _E4M3, plain(_E4M3, 576), _BF16)[-1],
        specs(arch, _BF16, PACKED["deepseek_v32"], _BF16)[0],
        specs(arch, _BF16, PACKED["deepseek_v4"], _BF16)[-1],
        specs(arch, _BF16, PACKED["deepseek_v41"], _BF16)[0],
        AppendLatentSpec(arch=arch.name, dtype=_BF16, record=PACKED["deepseek_v32"]),
        GatherLatentSpec(arch=arch.name, dtype=_BF16, record=PACKED["deepseek_v4"]),
    ]


def _samples(arch: Arch) -> list[Spec]:
    on_wgmma = [x for x in specs(arch, _BF16, plain(_BF16, 576), _BF16) if x.uses_wgmma]
    return [specs(arch, _BF16, PACKED["deepseek_v32"], _BF16)[0], *on_wgmma]


def _explained_record(options: ExplainOptions) -> Record:
    dim = options.latent_dim
    if options.cache_format is None:
        if dim is not None and dim not in VALUE_DIMS:
            raise ArgumentError(f"--latent-dim is {dim}; it must be one of {tuple(VALUE_DIMS)}")
        return plain(_E4M3 if options.fp8 else options.out, dim or 576)
    record = PACKED[options.cache_format]
    if dim not in (None, record.dim) or options.out not in record.query_dtypes:
        raise ArgumentError(
            f"--cache-format is {options.cache_format}, which takes only --latent-dim "
            f"{record.dim} and --out-dtype bf16"
        )
    return record


def _explain_latent(
    options: ExplainOptions, machine: Machine, has_lists: bool = False
) -> Explanation:
    """Explain m requests that each decode `q_len` tokens."""
    if options.m < 1 or options.out not in TYPES_16_BIT:
        raise ArgumentError("latent and sparse take --m of at least 1, and 16-bit queries")
    problem = choose.LatentProblem(
        dtype=options.out,
        record=_explained_record(options),
        out=options.out,
        heads=options.heads,
        has_lists=has_lists,
        requests=options.m,
        tokens=options.q_len,
        longest=options.q_len,
    )
    return Explanation(problem, choose.ranked(problem, machine))


def _explain_sparse(options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain the same batch with index lists, in which each token is a request of its own."""
    return _explain_latent(
        replace(options, m=options.m * options.q_len, q_len=1), machine, has_lists=True
    )


def _layer_kernels(layer: "Latent", machine: Machine) -> Iterator[Spec]:
    """Yield every row block, since the tokens of a request choose among them, and the copies."""
    yield from specs(machine.arch, layer.dtype, layer.record, layer.dtype, machine.debug)
    if _E4M3 in layer.record.query_dtypes:
        yield from specs(machine.arch, _E4M3, layer.record, layer.dtype, machine.debug)
    for kind in (AppendLatentSpec, GatherLatentSpec):
        yield kind(arch=machine.arch.name, dtype=layer.dtype, record=layer.record)


LATENT_ATTENTION = Family(
    name="latent",
    schedules=[LATENT],
    catalog=_catalog,
    samples=_samples,
    variants=_variants,
    explain={"latent": _explain_latent, "sparse": _explain_sparse},
    layer_kernels={"latent": _layer_kernels},
)
