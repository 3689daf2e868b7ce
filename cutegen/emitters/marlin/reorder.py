"""The kernel that permutes the activations' columns for an act-order weight."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.emitters.marlin.routing import routing_arguments


@dataclass(frozen=True, kw_only=True)
class ReorderSpec(Spec):
    op = "marlin_reorder"
    template = "marlin/reorder.cu.j2"

    routing: str

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, "the CTA has one row"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("x", DataType.u16, 2, "[input rows, x_columns]"),
            Strided("order", DataType.s32, 2, "[experts, k]: the column of x, or -1"),
            Strided("out", DataType.u16, 2, "[rows, k]", written=True),
            *routing_arguments(self.routing),
            Int32("x_columns", "the columns of x"),
            Int32("k", "packed columns"),
        )

    def _validate(self) -> None:
        require(
            self.routing in ("dense", "sorted"),
            f"routing is {self.routing}; it must be dense or sorted",
        )

    def _name_words(self) -> list[str]:
        return [self.routing]

    def _regions(self) -> list[Region]:
        return []
