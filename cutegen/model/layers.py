"""A model's kinds of layer, as one rank has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from cutegen._numbers import ceil_div
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.emitters.attention.problem import Features
from cutegen.emitters.latent.records import Record
from cutegen.emitters.marlin.packing import BLOCK, FIXED_GROUPS, LOOKUP, Packing
from cutegen.emitters.marlin.spec import activation_dtypes
from cutegen.model.schemes import PLAIN, Scheme

_OPERAND_DTYPES = {"fp8": DataType.e4m3, "int8": DataType.s8}


def w4a8_dtype(*schemes: Scheme) -> DataType | None:
    """Return the 8-bit activation dtype that all these weights ask for, if Marlin has it for them.

    Act-order rules it out, since a shard of K then has uneven groups.
    """
    wanted = schemes[0].activation_dtype
    for each in schemes if wanted else ():
        allowed = activation_dtypes(Packing(each.code, each.group and min(each.group, BLOCK), None))
        if each.ordered or each.activation_dtype != wanted or wanted not in allowed:
            return None
    return wanted


def w8a8_dtype(*schemes: Scheme) -> DataType | None:
    """Return the 8-bit dtype that all these weights share with their inputs, if they do.

    The W8A8 GEMMs take symmetric weights with one scale for each channel or matrix.
    """
    wanted = schemes[0].activation_dtype
    for each in schemes:
        own = _OPERAND_DTYPES.get(each.code)
        if each.group or each.zero_point or not own == each.activation_dtype == wanted:
            return None
    return wanted


@dataclass(frozen=True)
class Weight:
    """A quantized [n, k] weight, which may be a shard."""

    scheme: Scheme
    n: int
    k: int
    row_offset: int = 0  # the first row's position in its block of scales
    column_offset: int = 0  # the first column's position in its group
    cut: bool = False  # whether the shard has only some of the columns

    @classmethod
    def of(cls, scheme: Scheme, rows: range, columns: range, all_columns: int) -> "Weight":
        offsets = rows.start % BLOCK if scheme.blocks else 0, columns.start % (scheme.group or 1)
        return cls(scheme, len(rows), len(columns), *offsets, len(columns) < all_columns)

    @property
    def blockwise(self) -> bool:
        """Whether the FP8 blockwise GEMM takes this weight."""
        whole_blocks = self.scheme.blocks and not (self.row_offset or self.column_offset)
        return whole_blocks and self.n % 8 == self.k % 16 == 0

    @property
    def w8a8_dtype(self) -> DataType | None:
        """The operands' dtype, if `scaled_gemm` takes this weight."""
        return w8a8_dtype(self.scheme) if self.n % 8 == self.k % 16 == 0 else None

    @property
    def marlin(self) -> bool:
        """Whether Marlin takes this weight, as it does all that no other GEMM takes."""
        return not (self.blockwise or self.w8a8_dtype)

    @property
    def reorders(self) -> bool:
        return self.scheme.ordered or bool(self.column_offset % 8 or self.k % 8)

    @property
    def activation_dtype(self) -> DataType | None:
        return w4a8_dtype(self.scheme)

    def packings(self) -> list[Packing]:
        """Return the packings that the weight may get. An act-order may prove to be in order."""
        code, size = self.scheme.code, self.scheme.group or self.k
        alone = ceil_div(self.column_offset + self.k, size) == 1 and code not in FIXED_GROUPS
        groups = [None if alone else min(size, BLOCK)]
        if self.scheme.ordered and self.cut:
            groups += [LOOKUP, min(size, BLOCK)]
        return [Packing(code, x, "int" if self.scheme.zero_point else None) for x in groups]


class Layer:
    """The base of the kinds of layer. A family lists its kernels for a layer under its `kind`."""

    kind: ClassVar[str]

    def kernels(self, machine: Machine) -> Iterator[Spec]:
        """Yield every kernel that this layer can need, at any token count."""
        for family in catalog.families():
            if self.kind in family.layer_kernels:
                yield from family.layer_kernels[self.kind](self, machine)


@dataclass(frozen=True)
class Linear(Layer):
    kind = "linear"

    weight: Weight
    dtype: DataType
    bias: bool = False

    @property
    def bias_dtype(self) -> DataType | None:
        return DataType.f32 if self.bias else None


def experts_are_blockwise(up: Scheme, down: Scheme, hidden: int) -> bool:
    return up.blocks and down.blocks and hidden % 16 == 0


@dataclass(frozen=True)
class Experts(Layer):
    """One rank's share of an MoE layer."""

    kind = "experts"

    up: Weight
    down: Weight
    dtype: DataType
    count: int  # the experts on this rank
    global_count: int  # the experts on all ranks
    top_k: int
    activation: str
    bias: bool = False
    on_input: bool = False  # whether the router's weights scale the input
    gated: bool = True

    @property
    def bias_dtype(self) -> DataType | None:
        return DataType.f32 if self.bias else None

    @property
    def mapped(self) -> bool:
        """Whether the layer has an expert map, because other ranks hold some of its experts."""
        return self.count < self.global_count

    @property
    def blockwise(self) -> bool:
        return experts_are_blockwise(self.up.scheme, self.down.scheme, self.up.k)

    @property
    def plain(self) -> bool:
        """Whether the weights are 16-bit floats, in the dtype of the activations."""
        return self.up.scheme == PLAIN

    @property
    def w8a8_dtype(self) -> DataType | None:
        """The operands' dtype, if the layer is W8A8 with scales for each channel and token."""
        return w8a8_dtype(self.up.scheme, self.down.scheme)

    @property
    def static(self) -> bool:
        """Whether a W8A8 layer may have static activation scales."""
        return self.up.scheme.static and self.down.scheme.static

    @property
    def activation_dtype(self) -> DataType | None:
        return w4a8_dtype(self.up.scheme, self.down.scheme)


@dataclass(frozen=True)
class Attention(Layer):
    kind = "attention"

    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    dtype: DataType
    cache: DataType
    page_size: int
    features: Features
    block_lists: bool = False  # whether calls may have `block_indices`


@dataclass(frozen=True)
class Latent(Layer):
    """Attention on a latent cache. Its dense and its sparse form have the same kernels."""

    kind = "latent"

    heads: int
    dtype: DataType
    record: Record


@dataclass(frozen=True)
class Indexer(Layer):
    """A lightning indexer. `dtype` is that of its queries and keys before they are quantized."""

    kind = "indexer"

    heads: int
    dtype: DataType


@dataclass(frozen=True)
class BlockIndexer(Layer):
    """One rank's heads of an indexer that chooses blocks of keys."""

    kind = "block_indexer"

    heads: int
    dtype: DataType


@dataclass(frozen=True)
class Norm(Layer):
    """An RMSNorm, with the quantizer of the GEMM that follows it, and any router."""

    kind = "norm"

    columns: int
    dtype: DataType
    blockwise: bool = False
    w8a8_dtype: DataType | None = None
    experts: int = 0  # those that the router chooses among
    groups: int = 1


@dataclass(frozen=True)
class Mlp(Layer):
    """A dense, gated MLP. `up` has the gate's rows too."""

    kind = "mlp"

    up: Weight
    dtype: DataType
    activation: str = "silu"
