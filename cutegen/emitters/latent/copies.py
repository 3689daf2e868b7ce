"""The kernels that append records to a latent cache and gather them from it."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.emitters.latent import caches
from cutegen.emitters.latent.records import RECORDS, Record


@dataclass(frozen=True, kw_only=True)
class CopySpec(Spec):
    """What both directions share. `dtype` is the type of the keys outside the cache."""

    vector = 8

    dtype: DataType
    record: Record

    def _cache_arguments(self, written: bool) -> tuple[Argument, ...]:
        scale = (
            Strided("kv_scale", DataType.f32, 1, "one number, or null"),
            Float32("factor", "the scale, if it is a number"),
        )
        return (
            *caches.declare(self.record, written=written),
            Strided("slots", DataType.s32, 1, "[token]: page * page size + slot"),
            Int32("wide_slots", "whether slots is int64"),
            *(() if self.record.group else scale),
        )

    def _validate(self) -> None:
        self._require_among(record=RECORDS)
        self._require_among(dtype=self.record.float_dtypes)

    def _regions(self) -> list[Region]:
        return []


@dataclass(frozen=True, kw_only=True)
class AppendLatentSpec(CopySpec):
    op = "append_latent"
    template = "latent/append.cu.j2"

    @cached_property
    def roles(self) -> Roles:
        warps = ceil_div(self.record.dim, self.vector * WARP_THREADS)
        return Roles(
            (Role("worker", warps, f"each thread takes {self.vector} columns of a token"),)
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("latent", self.dtype, 1, "[token]; columns are contiguous"),
            Strided("rope", self.dtype, 1, "[token]: the columns after those of latent"),
            Int32("latent_dim", "the columns of latent"),
            *self._cache_arguments(written=True),
        )

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), "to", self.record.name]


@dataclass(frozen=True, kw_only=True)
class GatherLatentSpec(CopySpec):
    op = "gather_latent"
    template = "latent/gather.cu.j2"
    tokens = 4  # of each CTA

    @cached_property
    def roles(self) -> Roles:
        warps = self.tokens * self.record.dim // (self.vector * WARP_THREADS)
        return Roles(
            (Role("worker", warps, f"each thread takes {self.vector} columns of a token"),)
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("out", self.dtype, 1, "[token]; columns are contiguous", written=True),
            Int32("tokens", "the rows of out"),
            *self._cache_arguments(written=False),
        )

    def _name_words(self) -> list[str]:
        return [self.record.name, "to", short_name(self.dtype)]
