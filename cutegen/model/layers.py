"""A model's kinds of layer as one rank has them, and every kernel that each can choose."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec
from cutegen.emitters.attention import choose as attention
from cutegen.emitters.attention import choose_decode
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.heads import BYTES
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.emitters.attention.problem import BYTE_VALUE_COLUMNS, AttentionProblem, Features
from cutegen.emitters.gemm import choose as gemm
from cutegen.emitters.gemm import grouped_variants as grouped
from cutegen.emitters.gemm.problem import Epilogue, GroupedVariant
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.marlin.packing import BLOCK, FIXED_GROUPS, LOOKUP, Packing
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.moe.align import AlignSpec
from cutegen.emitters.moe.reduce import SumSpec
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.model.schemes import Scheme


@dataclass(frozen=True)
class Weight:
    """[n, k], which may be a shard."""

    scheme: Scheme
    n: int
    k: int
    row_offset: int = 0  # of its first row in a block of scales
    column_offset: int = 0  # of its first column in a group
    cut: bool = False  # it has only some of the columns

    @classmethod
    def of(cls, scheme: Scheme, rows: range, columns: range, all_columns: int) -> "Weight":
        offsets = rows.start % BLOCK * scheme.blocks, columns.start % (scheme.group or 1)
        return cls(scheme, len(rows), len(columns), *offsets, len(columns) < all_columns)

    @property
    def blockwise(self) -> bool:
        """Whether the FP8 GEMM takes it. Marlin takes any other."""
        whole_blocks = self.scheme.blocks and not (self.row_offset or self.column_offset)
        return whole_blocks and self.n % 8 == self.k % 16 == 0

    @property
    def reorders(self) -> bool:
        return self.scheme.ordered or bool(self.column_offset % 8 or self.k % 8)

    def packings(self) -> list[Packing]:
        """An activation order may turn out to be the plain one."""
        code, size = self.scheme.code, self.scheme.group or self.k
        alone = ceil_div(self.column_offset + self.k, size) == 1 and code not in FIXED_GROUPS
        groups = [None if alone else min(size, BLOCK)]
        if self.scheme.ordered and self.cut:
            groups += [LOOKUP, min(size, BLOCK)]
        return [Packing(code, x, "int" if self.scheme.zero_point else None) for x in groups]


@dataclass(frozen=True)
class Linear:
    weight: Weight
    dtype: DataType
    bias: bool = False

    def kernels(self, machine: Machine) -> Iterator[Spec]:
        arch, weight, bias = machine.arch, self.weight, DataType.f32 if self.bias else None
        if weight.blockwise:
            for aligned in (True, False):
                yield QuantizeSpec(
                    arch=arch.name,
                    source=self.dtype,
                    block_rows=1,
                    power_of_two=weight.scheme.power_of_two,
                    aligned=aligned,
                )
            yield from gemm.kernels(weight.n, weight.k, Epilogue(self.dtype, bias), machine)
            return
        for packing in weight.packings():
            yield from marlin.specs(arch, self.dtype, packing, MarlinVariant(bias=bias))
        if weight.reorders:
            yield ReorderSpec(arch=arch.name, routing="dense")


def experts_are_blockwise(up: Scheme, down: Scheme, hidden: int) -> bool:
    return up.blocks and down.blocks and hidden % 16 == 0


@dataclass(frozen=True)
class Experts:
    """One rank's share of an MoE layer."""

    up: Weight
    down: Weight
    dtype: DataType
    count: int  # on this rank
    spread: int  # on all ranks
    top_k: int
    activation: str
    bias: bool = False
    on_input: bool = False  # the router's weights
    gated: bool = True

    @property
    def blockwise(self) -> bool:
        return experts_are_blockwise(self.up.scheme, self.down.scheme, self.up.k)

    def kernels(self, machine: Machine) -> Iterator[Spec]:
        arch, name, mapped = machine.arch, machine.arch.name, self.count < self.spread
        bias, places = DataType.f32 if self.bias else None, self.blockwise
        yield AlignSpec(arch=name, mapped=mapped, places=places)
        yield SumSpec(
            arch=name, dtype=self.dtype, mapped=mapped and not places, weighted=not self.on_input,
            places=places,
        )  # fmt: skip
        if self.blockwise:
            power_of_two = self.up.scheme.power_of_two
            yield QuantizeSpec(
                arch=name,
                source=self.dtype,
                block_rows=1,
                power_of_two=power_of_two,
                routed=True,
                weighted=self.on_input,
            )
            first = GroupedVariant(
                "offsets", DataType.e4m3, bias, self.activation, self.gated, power_of_two
            )
            for half in (first, GroupedVariant("offsets", self.dtype, bias)):
                yield from grouped.specs(arch, half)
            return
        for routing in (("sorted", False), ("direct", mapped)):
            plain = MarlinVariant(*routing, bias)
            up = plain._replace(activation=self.activation, gated=self.gated)
            up = up._replace(row_weight="input" if self.on_input else None)
            for weight, use in ((self.up, up), (self.down, plain)):
                for packing in weight.packings():
                    yield from marlin.specs(arch, self.dtype, packing, use)
        if self.up.reorders or self.down.scheme.ordered:
            yield ReorderSpec(arch=name, routing="sorted")


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    dtype: DataType
    cache: DataType
    page_size: int
    features: Features

    def kernels(self, machine: Machine) -> Iterator[Spec]:
        """On contiguous keys, where a padded batch brings a mask, and on pages."""
        sizes = 1, 1, self.heads, self.kv_heads, self.dim, self.dim_v
        problem = AttentionProblem(*sizes, self.dtype, self.dtype, self.features)
        paged = replace(problem, cache=self.cache, page_size=self.page_size)
        step = BYTE_VALUE_COLUMNS if self.cache in BYTES else self.dim_v
        parts = (
            replace(paged, dim_v=min(step, self.dim_v - x)) for x in range(0, self.dim_v, step)
        )
        masked = replace(problem, features=self.features._replace(masked=True))
        for each in (problem, masked, *parts):
            yield from _narrowest(attention.ranked(each, machine))
        yield from _narrowest(choose_decode.ranked(paged, machine))
        yield AppendSpec(arch=machine.arch.name, dtype=self.dtype, cache=self.cache)
        yield MergeSpec(arch=machine.arch.name, dtype=self.dtype)


def _narrowest(choices: list[Choice]) -> Iterator[Spec]:
    least = attention.columns(choices[0].spec)
    return (choice.spec for choice in choices if attention.columns(choice.spec) == least)


Layer = Linear | Experts | Attention
