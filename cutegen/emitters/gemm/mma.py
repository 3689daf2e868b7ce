"""The GEMM schedule that uses mma.sync, fed by TMA where the target has it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import ceil_div, round_up
from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import stream_k
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.gemm.spec import BLOCK, DENSE, RASTER_GROUP_TOKENS, SIZES, GemmSpec
from cutegen.emitters.mma_costs import BLOCK_SCALED_SPEEDUP

_WORK_QUEUE_STAGES = 2
_WORK_WORDS = 12  # the size of struct GemmWork


@DENSE.register(configs.MMA)
@dataclass(frozen=True, kw_only=True)
class MmaGemmSpec(GemmSpec):
    """A swap-AB stream-K GEMM, with N sub-tiles of 128 weight rows on mma.sync's M side."""

    template = "gemm/mma.cu.j2"
    counter_words = stream_k.MOST_CTAS

    resident_ctas: int

    @property
    def by_tma(self) -> bool:
        return Feature.TMA in self.target.features

    @property
    def mma_speedup(self) -> int:
        """The rate of the 8-bit MMAs in the cost model, relative to that of 16-bit ones."""
        return 2 * BLOCK_SCALED_SPEEDUP if self.opt_in else 2

    @cached_property
    def roles(self) -> Roles:
        if self.by_tma:
            producer = Role("tile_producer", 1, "producer: loads A and B by TMA")
        else:
            producer = Role("tile_producer", 2, "producers: copy A and B by cp.async")
        members = (
            Role("consumer", 8, "each multiplies, scales and stores 16 weight rows in every 128"),
            producer,
            Role("scale_producer", 1, self.scale_duty),
            Role("scheduler", 1, "writes tile descriptors to the work queue"),
        )
        return Roles(members, self.resident_ctas)

    @cached_property
    def pipeline(self) -> Pipeline:
        pipeline = self._pipeline(scale_span=BLOCK)
        if self.by_tma:
            return pipeline
        tiles, scales = self.roles["tile_producer"], self.roles["scale_producer"]
        copier = replace(tiles, warps=tiles.warps + (scales.warps if self.is_blockwise else 0))
        return replace(pipeline, by_tma=(), by_threads=pipeline.buffers, copier=copier)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        shapes = zip(self.pipeline.buffers, ("[m, k]", "[n, k]"), strict=False)
        return (
            *(
                TensorMap(x.name, x.tile, about)
                if self.by_tma
                else Strided(x.name, self.operand_dtype, 2, about)
                for x, about in shapes
            ),
            *self._factor_arguments(),
            Strided("out", self.out, 2, "[m, n]", written=True),
            *SIZES,
            *([] if self.by_tma else [Int32("k", "the columns of A and B")]),
            Int32("group_m", "the rows of tiles in a raster group (GROUP_M)"),
            *stream_k.ARGUMENTS,
            *self._epilogue_arguments(),
        )

    def _validate(self) -> None:
        super()._validate()
        self._validate_tile()

    def _validate_tile(self) -> None:
        self._require_among(tile_m=(16, 32, 64), tile_n=(128, 256), resident_ctas=(1, 2))

    def _name_words(self) -> list[str]:
        return ["mma", f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        *readers, scheduler = self.roles.members
        work = Buffer(
            "work", Tile(DataType.s32, 1, _WORK_WORDS), _WORK_QUEUE_STAGES, "a tile descriptor"
        )
        tiles = Pipeline("tiles", (), (work,), scheduler, tuple(readers))
        return [*self.pipeline.buffers, work, self.pipeline, tiles]

    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        m, n, k, costs = problem.m, problem.n, problem.k, configs.MMA[self.arch].costs
        tile_rows = ceil_div(m, self.tile_m)
        count, rows = tile_rows * ceil_div(n, self.tile_n), m / tile_rows
        width = round_up(math.ceil(rows), 8)
        multiply_us = 2 * BLOCK * self.tile_n * width / costs.multiply_rate
        if self.is_integer or Feature.FP8_MMA_SYNC in machine.arch.features:
            block_us = multiply_us / self.mma_speedup
        else:  # every warp upcasts all the activations for itself
            upcast_rows = self.tile_n + self.roles["consumer"].warps * width
            upcast_us = upcast_rows * BLOCK / 8192 * costs.unpack_us
            block_us = together((multiply_us, upcast_us), costs.overlap)
        tiles = stream_k.Tiles(
            expected=count,
            most=count,
            k_blocks=ceil_div(k, BLOCK),
            rows=rows,
            shape=(self.tile_m, self.tile_n),
            block_us=block_us,
            block_bytes=BLOCK * (rows + self.tile_n),
            memory_bytes=k * (m + n) + m * n * byte_size(self.out) * (2 if self.accumulate else 1),
        )
        group_m = min(tile_rows, RASTER_GROUP_TOKENS // self.tile_m)
        return stream_k.launches(self, tiles, machine, costs, stages=self.stages, group_m=group_m)
