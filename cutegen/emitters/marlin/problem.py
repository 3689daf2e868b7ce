"""A Marlin GEMM's sizes and options. The routing is on the device, and is assumed uniform."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.expr import Functor
from cutegen.emitters.activations import Activation
from cutegen.emitters.marlin.packing import Packing

# The words that tuning files use for a field, where the two differ.
_KEY_WORDS = {"activation_dtype": "tokens"}


class MarlinVariant(NamedTuple):
    """The options of a call that select its kernel, beside the dtype and the packing."""

    routing: str = "dense"
    mapped: bool = False
    bias: DataType | None = None
    row_weight: str | None = None
    activation: Activation | None = None
    gated: bool = False
    activation_dtype: DataType | None = None
    epilogue: Functor | None = None


@dataclass(frozen=True)
class MarlinProblem:
    rows: int  # the output's rows
    n: int
    k: int
    dtype: DataType
    packing: Packing
    variant: MarlinVariant = MarlinVariant()  # noqa: RUF009 (immutable)
    experts: int = 1  # the global expert count, which the rows are spread over
    block_rows: int = 0  # the block size under sorted routing
    most_blocks: int = 0

    def __str__(self) -> str:
        words = f"rows={self.rows} n={self.n} k={self.k} experts={self.experts}"
        blocks = {"block_rows": self.block_rows, "most_blocks": self.most_blocks}
        fields = {_KEY_WORDS.get(name, name): x for name, x in self.variant._asdict().items()}
        options = [
            f"{name}={short_name(value) if isinstance(value, DataType) else value}"
            for name, value in (fields | blocks).items()
            if value
        ]
        return " ".join(["marlin", str(self.packing), short_name(self.dtype), words, *options])

    @property
    def active_experts(self) -> float:
        return float(self.experts * (1 - (1 - 1 / self.experts) ** self.rows))

    def blocks(self, tile_m: int) -> tuple[float, int]:
        """Return the expected number of row blocks, and the largest possible number."""
        if self.variant.routing != "sorted":
            count = self.rows if self.variant.routing == "direct" else ceil_div(self.rows, tile_m)
            return count, count
        height = min(self.block_rows, tile_m)  # a taller block is cut
        more = self.experts * _further_blocks(self.rows / self.experts, height)
        most = self.most_blocks * ceil_div(self.block_rows, tile_m)
        return min(self.active_experts + more, most), most


@lru_cache(maxsize=64)  # every candidate launch of a problem asks again
def _further_blocks(mean: float, height: int) -> float:
    """Return an expert's expected number of blocks after its first, if it has `mean` rows."""
    rows = NormalDist(mean, math.sqrt(mean))
    starts = range(height, int(mean + 4 * rows.stdev) + 1, height)
    return sum(1 - rows.cdf(start + 0.5) for start in starts)


def sorted_slots(rows: int, experts: int, block_rows: int) -> int:
    """Return the length of moe_align's sorted ids. As in vLLM, it is enough for any routing."""
    return rows * block_rows if rows < experts else rows + experts * (block_rows - 1)


def routed(problem: MarlinProblem, block_rows: int, local_experts: int) -> MarlinProblem:
    """Return the problem under sorted routing, or under direct routing if `block_rows` is 0."""
    if not block_rows:
        return replace(problem, variant=problem.variant._replace(routing="direct"))
    most = min(sorted_slots(problem.rows, local_experts, block_rows) // block_rows, problem.rows)
    variant = problem.variant._replace(routing="sorted", mapped=False)
    return replace(problem, variant=variant, block_rows=block_rows, most_blocks=most)
