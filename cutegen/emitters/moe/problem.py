"""The sizes and options that decide an MoE GEMM's kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from cutegen.core.dtypes import DataType, short_name
from cutegen.emitters import activations


class ExpertVariant(NamedTuple):
    """The options of an MoE GEMM that select its kernel."""

    operand: DataType = DataType.bf16
    out: DataType = DataType.bf16
    activation: activations.Activation | None = None
    gated: bool = False
    blockwise: bool = False

    def words(self) -> list[str]:
        operand = short_name(self.operand) + ("block" if self.blockwise else "")
        out = [] if self.out == self.operand else [short_name(self.out)]
        return [operand, *out, *activations.name_words(self.activation, self.gated)]


@dataclass(frozen=True)
class ExpertProblem:
    experts: int  # on this rank
    global_experts: int
    rows: int  # tokens * top_k
    n: int
    k: int
    variant: ExpertVariant
    block_rows: int = 0  # the block size of moe_align, or 0 if the kernel sorts for itself

    def __str__(self) -> str:
        return (
            f"expert_gemm {' '.join(self.variant.words())} experts={self.experts} "
            f"global_experts={self.global_experts} rows={self.rows} n={self.n} k={self.k} "
            f"block_rows={self.block_rows}"
        )
