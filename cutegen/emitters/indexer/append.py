"""The kernel that quantizes new keys into the indexer's paged cache."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec


@dataclass(frozen=True, kw_only=True)
class AppendKeysSpec(Spec):
    op = "append_index_keys"
    template = "indexer/append.cu.j2"
    key_lanes = 16

    dtype: DataType

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, f"{self.key_lanes} lanes quantize one key"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("keys", self.dtype, 1, "[tokens]; columns are contiguous"),
            Strided("codes", DataType.e4m3, 2, "[page, slot]: each page's first plane", True),
            Strided("scales", DataType.f32, 2, "[page, slot]: each page's second plane", True),
            Strided("slots", DataType.s32, 1, "[tokens]: page * page size + slot"),
            Int32("wide_slots", "whether slots is int64"),
            Int32("pages", "the pages in the cache"),
            Int32("page_size", "the slots in a page"),
            Int32("tokens", "the new keys"),
            Int32("dim", "the columns of a key"),
            Int32("power_of_two", "whether to round each scale up to a power of two"),
        )

    def _validate(self) -> None:
        require_float("dtype", self.dtype)

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype)]

    def _regions(self) -> list[Region]:
        return []
