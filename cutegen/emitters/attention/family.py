"""The registry's record of attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.attention import choose, choose_decode, variants
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.block_table import BlockTableSpec
from cutegen.emitters.attention.decode import DECODE
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.emitters.attention.prefill import PREFILL
from cutegen.emitters.attention.problem import AttentionProblem, check_heads

if TYPE_CHECKING:
    from cutegen.model.layers import Attention


def _one_sequence(subject: str, options: ExplainOptions, dtype: DataType) -> AttentionProblem:
    check_heads(options.heads, options.kv_heads, options.head_dim, options.head_dim)
    if options.m < 1 or dtype == DataType.f32:
        raise ArgumentError(f"{subject} takes --m of at least 1, and queries that are not fp32")
    return AttentionProblem(
        sequences=1,
        tokens=options.m,
        heads=options.heads,
        kv_heads=options.kv_heads,
        dim=options.head_dim,
        dim_v=options.head_dim,
        dtype=dtype,
        out=options.out,
    )


def _explain_prefill(options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain one sequence of m tokens."""
    problem = _one_sequence("attention", options, DataType.e4m3 if options.fp8 else options.out)
    problem = choose.launches(problem, machine)[0]
    return Explanation(problem, choose.ranked(problem, machine))


def _explain_decode(options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain m requests that each decode `q_len` tokens."""
    problem = replace(
        _one_sequence("decode", options, options.out),
        sequences=options.m,
        tokens=options.m * options.q_len,
        cache=DataType.e4m3 if options.fp8 else options.out,
        page_size=16,
        longest=options.q_len,
    )
    return Explanation(problem, choose_decode.ranked(problem, machine))


def _layer_kernels(layer: "Attention", machine: Machine) -> Iterator[Spec]:
    """Yield the kernels for contiguous keys, plain, trimmed or under a mask, and for pages."""
    problem = AttentionProblem(
        sequences=1,
        tokens=1,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        dim=layer.dim,
        dim_v=layer.dim_v,
        dtype=layer.dtype,
        out=layer.dtype,
        features=layer.features,
    )
    masked = replace(problem, features=layer.features._replace(masked=True))
    paged = replace(problem, cache=layer.cache, page_size=layer.page_size)
    trimmed = replace(problem, features=layer.features._replace(trimmed=True))
    for whole in (problem, masked, trimmed, paged):
        for part in choose.launches(whole, machine).values():
            yield from _narrowest(choose.ranked(part, machine))
    unpaged = replace(trimmed, cache=layer.dtype)
    for cached in (
        paged,
        unpaged,
        replace(unpaged, features=trimmed.features._replace(masked=True)),
    ):
        yield from _narrowest(choose_decode.ranked(cached, machine))
    yield AppendSpec(arch=machine.arch.name, dtype=layer.dtype, cache=layer.cache)
    yield MergeSpec(arch=machine.arch.name, dtype=layer.dtype)
    if layer.block_lists:  # contiguous keys then take the decode kernel too
        yield BlockTableSpec(arch=machine.arch.name)
        yield from _narrowest(choose_decode.ranked(replace(paged, cache=layer.dtype), machine))


def _narrowest(choices: list[Choice]) -> Iterator[Spec]:
    least = choose.columns(choices[0].spec)
    return (choice.spec for choice in choices if choose.columns(choice.spec) == least)


ATTENTION = Family(
    name="attention",
    schedules=[PREFILL, DECODE],
    catalog=variants.catalog,
    samples=variants.samples,
    variants=variants.variants,
    explain={"attention": _explain_prefill, "decode": _explain_decode},
    layer_kernels={"attention": _layer_kernels},
)
