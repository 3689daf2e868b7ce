"""A packed weight and a routing, as the plans of Marlin's GEMM see them."""

from dataclasses import dataclass, field
from typing import Any

from cutegen._numbers import round_up
from cutegen.core.dtypes import DataType
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.marlin.packing import Header
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant


@dataclass(frozen=True, eq=False)
class PackedInfo:
    """The parts of a packed weight. packing.py describes them."""

    header: Header
    blocks: TensorInfo
    channel_scale: TensorInfo
    order: TensorInfo | None
    table: TensorInfo | None
    visits: TensorInfo | None

    @classmethod
    def take(cls, arguments: dict[str, Any], prefix: str = "") -> "PackedInfo":
        """Remove one weight's parts from an op's arguments."""
        names = "blocks", "channel_scale", "order", "table", "visits"
        header = Header.parse(arguments.pop(f"{prefix}header"))
        return cls(header, **{name: arguments.pop(prefix + name) for name in names})

    @property
    def experts(self) -> int:
        return self.blocks.shape[0]

    def problem(self, dtype: DataType, variant: MarlinVariant, experts: int = 1) -> MarlinProblem:
        """Return the problem of a single row, which holds all that stays fixed for the weight."""
        packing, n, k, k_offset = self.header
        k = k_offset + k if self.order is None else self.order.shape[1]
        return MarlinProblem(1, round_up(n, 8), k, dtype, packing, variant, experts)


@dataclass(frozen=True, eq=False)
class Routing:
    """How a GEMM finds each output row's expert and input row."""

    kind: str  # "dense", "sorted" or "direct"
    rows: int  # of the output
    fan_out: int = 1  # output rows per row of x
    arguments: dict[str, Any] = field(default_factory=dict)  # the tables of this kind, and sizes

    def kernel_arguments(self, experts: int) -> dict[str, Any]:
        if self.kind == "dense":
            return {"rows": self.rows}
        return self.arguments | {"rows": self.rows, "experts": experts, "fan_out": self.fan_out}
