"""The kernels that merge partial results of attention by their log-sum-exps."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require

_ROWS = "[sequence, token, head]"


def merged_types(dtype: DataType) -> tuple[DataType, ...]:
    """Return the dtypes into which parts of this dtype can be merged."""
    return (dtype, *TYPES_16_BIT) if dtype == DataType.f32 else (dtype, DataType.f32)


@dataclass(frozen=True, kw_only=True)
class MergeSpec(Spec):
    """The merge of two parts, each with its own tensors."""

    op = "merge_attention"
    template = "attention/merge.cu.j2"
    vector = 8

    dtype: DataType
    out: DataType | None = None  # the default is the parts' dtype

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", self.out or self.dtype)
        super().__post_init__()

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, f"each thread takes {self.vector} columns of a head"),))

    def _parts(self) -> list[Argument]:
        return [
            argument
            for part in "ab"
            for argument in (
                Strided(f"o_{part}", self.dtype, 3, f"{_ROWS}; columns are contiguous"),
                Strided(f"lse_{part}", DataType.f32, 3, _ROWS),
            )
        ]

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        assert self.out is not None
        return (
            *self._parts(),
            Strided("out", self.out, 3, f"{_ROWS}; columns are contiguous", written=True),
            Strided("lse", DataType.f32, 3, _ROWS, written=True),
            Int32("rows", "sequences * tokens * heads"),
            Int32("tokens", "the tokens of each sequence"),
            Int32("heads", "the query heads"),
            Int32("vectors", f"the head dim / {self.vector}"),
        )

    def _validate(self) -> None:
        require_float("dtype", self.dtype)
        require(
            self.out in merged_types(self.dtype),
            f"dtype is {self.dtype} and out is {self.out}; they must agree unless one is fp32",
        )

    def _name_words(self) -> list[str]:
        assert self.out is not None
        converted = [] if self.out == self.dtype else ["to", short_name(self.out)]
        return [short_name(self.dtype), *converted]

    def _regions(self) -> list[Region]:
        return []


@dataclass(frozen=True, kw_only=True)
class StackMergeSpec(MergeSpec):
    """The merge of any number of parts, which lie along the first dimension of one tensor."""

    template = "attention/merge_stack.cu.j2"

    def _parts(self) -> list[Argument]:
        rows = "[part, sequence, token, head]"
        return [
            Strided("o_parts", self.dtype, 4, f"{rows}; columns are contiguous"),
            Strided("lse_parts", DataType.f32, 4, rows),
            Int32("parts", "the number of parts"),
        ]

    def _name_words(self) -> list[str]:
        return ["stack", *super()._name_words()]
