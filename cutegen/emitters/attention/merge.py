"""The kernel that merges two partial results of attention by their log-sum-exps."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec


@dataclass(frozen=True, kw_only=True)
class MergeSpec(Spec):
    op = "merge_attention"
    template = "attention/merge.cu.j2"
    vector = 8

    dtype: DataType

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, f"each thread takes {self.vector} columns of a head"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        rows = "[sequence, token, head]"
        pairs = (("o_a", "lse_a", False), ("o_b", "lse_b", False), ("out", "lse", True))
        return (
            *(
                argument
                for values, lse, written in pairs
                for argument in (
                    Strided(values, self.dtype, 3, f"{rows}; columns are contiguous", written),
                    Strided(lse, DataType.f32, 3, rows, written),
                )
            ),
            Int32("rows", "sequences * tokens * heads"),
            Int32("tokens", "the tokens of each sequence"),
            Int32("heads", "the query heads"),
            Int32("vectors", f"the head dim / {self.vector}"),
        )

    def _validate(self) -> None:
        require_float("dtype", self.dtype)

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype)]

    def _regions(self) -> list[Region]:
        return []
