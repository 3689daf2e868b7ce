"""The Marlin schedule that uses mma.sync."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.core.arguments import Argument
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.emitters import stream_k
from cutegen.emitters.marlin.spec import MarlinSpec


@dataclass(frozen=True, kw_only=True)
class MmaMarlinSpec(MarlinSpec):
    template = "marlin/mma.cu.j2"
    counter_words = stream_k.MOST_CTAS

    @cached_property
    def roles(self) -> Roles:
        return self._roles("copies weights by cp.async", None, None)

    @cached_property
    def pipeline(self) -> Pipeline:
        ring, (*_, weights, tokens) = self._stages(), self.roles.members
        copier = replace(weights, warps=weights.warps + tokens.warps)
        return replace(ring, by_tma=(), by_threads=ring.buffers, copier=copier)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return *self._arguments(), *stream_k.ARGUMENTS

    def _regions(self) -> list[Region]:
        tiles = self._tiles(("parts", DataType.s32, stream_k.PART_WORDS, "the CTA's part of its K"))
        return [*self.pipeline.buffers, *tiles.buffers, self.pipeline, tiles]
