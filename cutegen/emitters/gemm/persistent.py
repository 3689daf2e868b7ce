"""The persistent wgmma schedule, for many tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.gemm import configs, cost
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.gemm.spec import (
    BLOCK,
    DENSE,
    RASTER_GROUP_TOKENS,
    SIZES,
    GemmSpec,
)


class TileGrid(NamedTuple):
    """A problem's tiles, counted in the tiles of whole clusters."""

    cluster_ctas: int
    rows: int
    tiles: int
    room: int  # the clusters that the GPU runs at once


@DENSE.register(configs.PERSISTENT)
@dataclass(frozen=True, kw_only=True)
class PersistentSpec(GemmSpec):
    """A warp-specialized, persistent GEMM.

    Each consumer warpgroup has 64 tokens, and computes one N sub-tile at a time.
    """

    template = "gemm/persistent.cu.j2"
    needs = (Feature.WGMMA,)
    warpgroups = 2
    splits_last_wave = False

    tile_m: int = warpgroups * WGMMA_M
    sub_tile_n: int

    @property
    def sub_tiles(self) -> int:
        """The number of N sub-tiles."""
        return self.tile_n // self.sub_tile_n

    @property
    def mma_n(self) -> int:
        """The width of a wgmma."""
        return self.sub_tile_n

    @property
    def extended_wgmma(self) -> bool:
        return self.mma_n not in BASIC_WGMMA_WIDTHS

    @property
    def overlaps_stores(self) -> bool:
        """Whether an N sub-tile is staged while the next one's wgmmas run.

        Some epilogues lack the registers for that, and narrow tiles wait for memory anyway.
        """
        is_plain = self.out != DataType.f32 and not (self.accumulate or self.epilogue)
        return is_plain and self.tile_n >= BLOCK

    @property
    def scale_span(self) -> int:
        """The size of the groups of weight rows in a tile that never straddle two scales."""
        return math.gcd(self.sub_tile_n, BLOCK)

    @property
    def accumulator_registers(self) -> int:
        """A thread's accumulators for the tile, plus its partial ones for one N sub-tile."""
        return (self.tile_n + self.sub_tile_n) // 2

    @property
    def _registers(self) -> tuple[int, int]:
        """The registers of a consumer thread and of a producer thread."""
        return 232, 40

    @cached_property
    def roles(self) -> Roles:
        consumer, producer = self._registers
        duty = "each multiplies, scales and stages 16 tokens"
        return Roles((
            Role("consumer", self.warpgroups * WARPGROUP_WARPS, duty, consumer),
            *self._producers(producer),
            Role("epilogue", 1, "stores the staged sub-tiles by TMA", producer),
            Role("spare", 1, "gives up its registers and exits", producer),
        ))  # fmt: skip

    @cached_property
    def pipeline(self) -> Pipeline:
        # Narrow tiles wait for memory rather than for instructions, so their loops stay rolled.
        return self._pipeline(self.scale_span, multicast=True, unrolled=self.tile_n >= BLOCK)

    @cached_property
    def out_box(self) -> Tile:
        """A warpgroup's rows of the output, by the widest swizzle span that divides a sub-tile."""
        size = byte_size(self.out)
        span = next((span for span in (128, 64) if self.sub_tile_n * size % span == 0), 0)
        return Tile(self.out, WGMMA_M, span // size or self.sub_tile_n, swizzled=bool(span))

    @cached_property
    def stores(self) -> Pipeline:
        """The pipeline from the consumers to the epilogue warp, with a stage for each warpgroup."""
        boxes = replace(self.out_box, rows=WGMMA_M * self.sub_tile_n // self.out_box.columns)
        staging = Buffer("staging", boxes, self.warpgroups, "an N sub-tile of the output")
        warpgroup = replace(self.roles["consumer"], warps=WARPGROUP_WARPS)
        return Pipeline(
            "stores", (), (staging,), warpgroup, (self.roles["epilogue"],), by_warps=True
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        previous = Strided("previous", self.out, 2, "out's initial values", view_of="out")
        return (
            *self._input_arguments(),
            TensorMap("out", self.out_box, "[m, n]"),
            *([previous] if self.accumulate else []),
            *SIZES,
            Int32("group_m", "the rows of clusters in a raster group (GROUP_M)"),
            *self._epilogue_arguments(),
        )

    def _validate(self) -> None:
        super()._validate()
        require(self.tile_m == 128, f"tile_m is {self.tile_m}; two warpgroups take 2 x 64 = 128")
        require(
            self.sub_tile_n % 16 == 0 and self.tile_n % self.sub_tile_n == 0 and self.tile_n <= 256,
            f"tile_n is {self.tile_n} and sub_tile_n {self.sub_tile_n}; a tile is at most 256 "
            "wide and made of whole N sub-tiles, each a multiple of 16 wide",
        )
        require(
            self.accumulator_registers <= 192,
            f"accumulators take ({self.tile_n} + {self.sub_tile_n}) / 2 = "
            f"{self.accumulator_registers} registers a thread; at most 192 fit",
        )

    def _name_words(self) -> list[str]:
        sub_tile = [f"slab{self.sub_tile_n}"] if self.sub_tiles > 1 else []
        return ["persistent", f"{self.tile_m}x{self.tile_n}", *sub_tile, *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [*self.pipeline.buffers, *self.stores.buffers, self.pipeline, self.stores]

    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        for grid in self.grids(problem, machine):
            clusters = min(grid.tiles, grid.room)
            waves = ceil_div(grid.tiles, clusters)
            yield self._scored(problem, machine, grid, clusters, waves)

    def grids(self, problem: GemmProblem, machine: Machine) -> Iterator[TileGrid]:
        may_pair = problem.m > self.tile_m and machine.runs_cluster(2)
        for ctas in (1, 2) if may_pair else (1,):
            rows = ceil_div(problem.m, self.tile_m * ctas)
            tiles = rows * ceil_div(problem.n, self.tile_n)
            yield TileGrid(ctas, rows, tiles, machine.sm_count // ctas)

    def _scored(
        self,
        problem: GemmProblem,
        machine: Machine,
        grid: TileGrid,
        clusters: int,
        waves: float,
        extra_us: float = 0,
    ) -> Choice:
        """Score a launch whose busiest CTA computes `waves` tiles and spends `extra_us` besides."""
        costs, tile = configs.PERSISTENT[self.arch].costs, (self.tile_m, self.tile_n)
        block_us = costs.block_us[tile] * (costs.stream_k_slowdown if self.splits_last_wave else 1)
        sm_us = waves * ceil_div(problem.k, BLOCK) * block_us
        sm_us += (math.ceil(waves) - 1) * costs.store_us[tile]
        rows = min(problem.m, self.tile_m)
        last_store_us = self.tile_n * (costs.last_column_us + rows * costs.last_store_us)
        start_us = costs.persistent_start_us + last_store_us + extra_us
        if grid.cluster_ctas > 1:
            start_us, sm_us = start_us + costs.pair_us, sm_us * costs.pair_slowdown
        launch = {
            "ctas": clusters * grid.cluster_ctas,
            "cluster_ctas": grid.cluster_ctas,
            "group_m": min(grid.rows, RASTER_GROUP_TOKENS // (self.tile_m * grid.cluster_ctas)),
        }
        return cost.scored(
            self, launch, problem, costs, start_us=start_us, sm_us=sm_us, weight_reads=grid.rows
        )
