"""The kernel that builds a mask_mod's block mask. attention/block_mask.cuh describes the table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound, Functor
from cutegen.core.plan import Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.attention.heads import BLOCK_MASK_SIZES, TRIM_ARGUMENTS

_WARPS = 4
_CTAS_PER_SM = 16  # so many fill an SM


@dataclass(frozen=True, kw_only=True)
class BlockMaskSpec(Spec):
    op = "block_mask"
    template = "attention/block_mask.cu.j2"
    strip_queries, cell_keys, label_words = 256, 64, 4  # the constants of block_mask.cuh
    trimmed = True  # it takes used lengths and left padding

    mask_mod: Functor

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", _WARPS, "evaluate one column of the table at a time"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        s32 = DataType.s32
        return (
            Strided("block_mask", s32, 2, "[KV head, row]; words are contiguous", written=True),
            *BLOCK_MASK_SIZES,
            Strided("q_bounds", s32, 1, "cu_seqlens_q; null in a padded batch"),
            Strided("k_bounds", s32, 1, "cu_seqlens_k, or null"),
            *TRIM_ARGUMENTS,
            Int32("sequences", "the batch size"),
            Int32("q_rows", "the tokens of a sequence in a padded batch, or else all tokens"),
            Int32("k_rows", "the most keys of a sequence, or all keys with cu_seqlens_k"),
            Int32("rows", "the table's rows for each KV head"),
            Int32("parts", "the CTAs that share a row"),
            Int32("group", "the query heads that a row covers; 1 if the mask_mod ignores `head`"),
            *self.mask_mod.arguments,
        )

    def _validate(self) -> None:
        pass

    def _name_words(self) -> list[str]:
        return [self.mask_mod.word]

    def _regions(self) -> list[Region]:
        return []


class MaskSizes(NamedTuple):
    """The sizes of a call that decide those of its block mask."""

    sequences: int
    q_rows: int  # the tokens of a sequence in a padded batch, or else all tokens
    keys: int  # the most that a sequence can have
    heads: int
    kv_heads: int
    varlen: bool

    def __str__(self) -> str:
        queries = f"{self.q_rows} queries {'in all' if self.varlen else 'each'}"
        return (
            f"{self.sequences} sequences with {queries} and up to {self.keys} keys, and "
            f"{self.heads} heads on {self.kv_heads} KV heads"
        )

    @property
    def strips(self) -> int:
        return ceil_div(self.q_rows, BlockMaskSpec.strip_queries)

    @property
    def columns(self) -> int:
        """The columns of a row. A multiple of 4 keeps the rows on 16 bytes."""
        return 4 * ceil_div(self.keys, 4 * BlockMaskSpec.cell_keys)

    def table_shape(self, by_sequence: bool, by_head: bool) -> tuple[int, int, int]:
        """Return [KV heads, rows, words], for a mask that differs among sequences or heads."""
        if self.varlen:  # sequence i starts at row cu_seqlens_q[i] // 256 + i
            rows = self.q_rows // BlockMaskSpec.strip_queries + self.sequences
        else:
            rows = self.strips * self.sequences if by_sequence else self.strips
        return self.kv_heads if by_head else 1, rows, BlockMaskSpec.label_words + 3 * self.columns

    def table_arguments(self, table: TensorInfo) -> dict[str, Any]:
        """Return the arguments through which a kernel reads or writes a table for these sizes."""
        heads, rows, _ = table.shape
        by_sequence = self.varlen or bool(rows != self.strips)
        shape = self.table_shape(by_sequence, by_head=bool(heads != 1))
        if table.shape != shape or not table.has_aligned_rows():
            raise ArgumentError(
                f"block_mask has shape {list(table.shape)} and strides {list(table.strides)}; it "
                f"must come from create_block_mask, for {self}"
            )
        return {
            "block_mask": table.rows(2),
            "mask_columns": self.columns,
            "sequence_rows": 1 if self.varlen else self.strips if by_sequence else 0,
        }


def launch(
    planner: Planner, table: TensorInfo, mask_mod: Bound, sizes: MaskSizes, lengths: dict[str, Any]
) -> None:
    """Fill a table. `lengths` has the tensors that say where the sequences lie."""
    heads, rows, _ = table.shape
    wanted = ceil_div(_CTAS_PER_SM * planner.machine.sm_count, heads * rows)
    parts = minimum(wanted, sizes.columns // _WARPS)
    spec = BlockMaskSpec(arch=planner.machine.arch.name, mask_mod=mask_mod.functor)
    planner.launch(
        planner.first_of(spec, ctas=heads * rows * parts),
        sizes.table_arguments(table)
        | lengths
        | {"sequences": sizes.sequences, "q_rows": sizes.q_rows, "k_rows": sizes.keys}
        | {"rows": rows, "parts": parts}
        | {"group": sizes.heads // sizes.kv_heads if mask_mod.functor.uses("head") else 1}
        | mask_mod.arguments(),
    )
