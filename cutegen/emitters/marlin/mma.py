"""The Marlin schedule that uses mma.sync."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.emitters import stream_k
from cutegen.emitters.marlin import configs, cost
from cutegen.emitters.marlin.packing import BLOCK, SUB_TILE_CHANNELS
from cutegen.emitters.marlin.problem import MarlinProblem
from cutegen.emitters.marlin.spec import SCHEDULES, MarlinSpec


@SCHEDULES.register(configs.MMA)
@dataclass(frozen=True, kw_only=True)
class MmaMarlinSpec(MarlinSpec):
    template = "marlin/mma.cu.j2"
    merges_producers = False
    keeps_codes = False  # FP4 codes go to the tensor cores as they are
    counter_words = stream_k.MOST_CTAS

    @property
    def mma_speedup(self) -> float:
        """The MMAs' rate in the cost model, relative to that on 16-bit operands."""
        return 1

    @property
    def token_bytes(self) -> int:
        """The size of a token's activations in one K block, in the cost model."""
        return 2 * BLOCK

    @cached_property
    def roles(self) -> Roles:
        return self._roles("copies weights by cp.async", consumer=None, producer=None)

    @cached_property
    def pipeline(self) -> Pipeline:
        pipeline = self._stages()
        weights, tokens = self.roles["weight_producer"], self.roles["activation_producer"]
        copier = replace(weights, warps=weights.warps + tokens.warps)
        return replace(pipeline, by_tma=(), by_threads=pipeline.buffers, copier=copier)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return *self._arguments(), *stream_k.ARGUMENTS

    def _regions(self) -> list[Region]:
        tiles = self._work_queue(
            ("parts", DataType.s32, stream_k.PART_WORDS, "the CTA's stream-K range")
        )
        return [*self.pipeline.buffers, *tiles.buffers, self.pipeline, tiles]

    def launches(self, problem: MarlinProblem, machine: Machine) -> Iterator[Choice]:
        costs, packing = configs.MMA[self.arch].costs, problem.packing
        blocks, most_blocks = problem.blocks(self.tile_m)
        blocks, columns = max(blocks, 1), ceil_div(problem.n, self.tile_n)
        rows, sub_tiles = min(problem.rows / blocks, self.tile_m), self.tile_n // SUB_TILE_CHANNELS
        width = next(width for width in self.widths if width >= rows)
        multiply_us = 2 * BLOCK * self.tile_n * width / costs.multiply_rate / self.mma_speedup
        dequantize_us = sub_tiles * costs.unpack_us * cost.dequantize_work(packing)
        weight_bytes = problem.active_experts * cost.weight_bytes(problem)
        tiles = stream_k.Tiles(
            expected=blocks * columns,
            most=max(most_blocks, 1) * columns,
            k_blocks=ceil_div(problem.k, BLOCK),
            rows=rows,
            shape=(self.tile_m, self.tile_n),
            block_us=together((multiply_us, dequantize_us), costs.overlap),
            block_bytes=sub_tiles * packing.block_bytes + self.token_bytes * rows,
            memory_bytes=weight_bytes + 2 * problem.rows * problem.n,
        )
        group_m = 1 if cost.single_use(problem, blocks) else cost.RASTER_GROUP
        return stream_k.launches(self, tiles, machine, costs, stages=self.stages, group_m=group_m)
