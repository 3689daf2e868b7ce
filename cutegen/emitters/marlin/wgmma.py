"""The two Marlin schedules."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARP_THREADS, Feature
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.cluster_reduce import cluster_sum
from cutegen.emitters.marlin.spec import MarlinSpec


@dataclass(frozen=True, kw_only=True)
class WgmmaMarlinSpec(MarlinSpec):
    template = "marlin/wgmma.cu.j2"
    needs = (Feature.WGMMA,)
    partial_width = 64  # of a wgmma on 8-bit tokens

    @property
    def claims(self) -> bool:
        """Whether tiles are uneven, and so are claimed from a counter."""
        return self.routing == "sorted"

    @property
    def counter_words(self) -> int:
        return 2 * self.claims

    @property
    def splits_k(self) -> bool:
        """Narrow tiles can be summed across a cluster; wide ones stage their output instead."""
        return self.slabs == 1

    @property
    def operand_buffers(self) -> int:
        """Narrow wgmmas are bound by latency, and have the registers to wait less often."""
        return 4 if self.slabs == 1 and self.packing.bits == 4 else 2

    @property
    def wgmma_widths(self) -> list[int]:
        most = self.partial_width if self.tokens else self.tile_m
        return sorted({part for w in self.widths for part in (min(w, most), w - most) if part > 0})

    @property
    def extended_wgmma(self) -> bool:
        return not set(self.wgmma_widths) <= set(BASIC_WGMMA_WIDTHS)

    @cached_property
    def roles(self) -> Roles:
        registers = (224, 56) if self.resident_ctas == 1 else (96, 48)
        return self._roles("one thread loads weights by bulk copies", *registers, not self.splits_k)

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._stages()

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        even_rows = self.routing == "dense" and not self.splits_k
        return (
            *self._arguments(),
            *[Int32("tile_rows", "at most kTileM")] * even_rows,
            Int32("single_use", "whether each weight is expected to be read only once"),
            Int32("only_x_pending", "see marlin_loaders.cuh"),
            *[Strided("counters", DataType.u32, 1, "see TileCounter", written=True)] * self.claims,
        )

    @cached_property
    def staged(self) -> Pipeline:
        """Sixteen more bytes in a row spread the rows over the banks."""
        rows = Tile(self.dtype, WARP_THREADS, self.tile_n // (1 + self.gated) + 8)
        staging = Buffer("staging", rows, 2 if self.gated else 3, "output on its way out")
        consumer, storer = self.roles["consumer"], self.roles["storer"]
        return Pipeline("staged", (), (staging,), consumer, (storer,), by_warps=True)

    def _regions(self) -> list[Region]:
        tiles = self._tiles()
        regions: list[Region] = [*self.pipeline.buffers, *tiles.buffers, self.pipeline, tiles]
        regions.append(Barriers("ending", 1, "the weight loader is near a tile's end"))
        if self.splits_k:
            return [*regions, *cluster_sum(self.tile_m, self.roles["consumer"])]
        return [*regions, *self.staged.buffers, self.staged]
