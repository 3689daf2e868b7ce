"""The kernel that writes new keys and values into a paged cache."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.emitters.attention.caches import PAGE_SIZE_ARGUMENTS


@dataclass(frozen=True, kw_only=True)
class AppendSpec(Spec):
    op = "append_kv"
    template = "attention/append.cu.j2"
    vector = 8

    dtype: DataType
    cache: DataType

    @property
    def copies(self) -> bool:
        """Whether the input is quantized already, so that its bits are copied with no scale."""
        return bool(self.dtype == DataType.e4m3)

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, f"each thread takes {self.vector} columns of K or V"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        new = "[sequence, token, head]; columns are contiguous"
        pool = "[page, slot, head]; columns are contiguous"
        scales: list[Argument] = [
            *(Strided(f"{x}_scale", DataType.f32, 1, "[head], or null") for x in "kv"),
            *(Float32(f"{x}_factor", "the scale, if it is a number") for x in "kv"),
        ]
        return (
            *(Strided(x, self.dtype, 3, new) for x in "kv"),
            *(Strided(f"{x}_cache", self.cache, 3, pool, written=True) for x in "kv"),
            Strided("slots", DataType.s32, 2, "[sequence, token]: page * page size + slot"),
            *([] if self.copies else scales),
            Int32("wide_slots", "whether slots is int64"),
            Int32("pages", "the pages in the cache"),
            *PAGE_SIZE_ARGUMENTS,
            Int32("rows", "sequences * tokens * kv_heads"),
            Int32("tokens", "the tokens of each sequence"),
            Int32("kv_heads", "the heads of K and V"),
            *(Int32(f"{x}_vectors", f"the head dim / {self.vector}") for x in ("key", "value")),
        )

    def _validate(self) -> None:
        if self.copies:
            require(self.cache == self.dtype, f"cache is {self.cache}; e4m3 input needs e4m3")
        else:
            require_float("dtype", self.dtype)
        require(
            self.cache in (*TYPES_16_BIT, *TYPES_8_BIT),
            f"cache is {self.cache}; it must be bf16, fp16, e4m3 or int8",
        )

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), "to", short_name(self.cache)]

    def _regions(self) -> list[Region]:
        return []
