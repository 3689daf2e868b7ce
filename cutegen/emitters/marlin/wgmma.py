"""The Marlin schedule that uses wgmma."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARP_THREADS, Arch, Feature
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.choice import Choice, Machine, launch_for, together
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.cluster_reduce import SPLITS, reduction_regions, usable_sms
from cutegen.emitters.marlin import configs, cost
from cutegen.emitters.marlin.configs import MarlinConfig
from cutegen.emitters.marlin.packing import BLOCK, SUB_TILE_CHANNELS, Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.spec import SCHEDULES, MarlinSpec


@SCHEDULES.register(configs.WGMMA)
@dataclass(frozen=True, kw_only=True)
class WgmmaMarlinSpec(MarlinSpec):
    template = "marlin/wgmma.cu.j2"
    needs = (Feature.WGMMA,)

    @property
    def folds_scales(self) -> bool:
        """Whether MXFP4's scales go into the 8-bit weights, by a table in shared memory."""
        return self.activation_dtype is not None and self.packing.code == "mxfp4"

    @property
    def gathers_scales(self) -> bool:
        """The scheduler then need not wait for the quantizer, so the weights load early."""
        return self.activation_dtype is not None

    @property
    def alternates_partials(self) -> bool:
        """Whether W4A8 promotes one set of partial accumulators under the wgmmas of another.

        That pays with several groups in a block, and in tiles of 64 x 256. There it takes 4% off
        an MXFP4 layer with 24 rows for each expert on an H200, and in taller tiles nothing.
        """
        has_groups = self.packing.groups > 1 and not self.folds_scales
        return has_groups or (self.sub_tiles, self.tile_m) == (2, 64)

    @property
    def costs(self) -> configs.WgmmaMarlinCosts:
        if self.routing == "dense":
            return configs.DENSE_WGMMA[self.arch].costs
        return (configs.ROUTED_W4A8 if self.activation_dtype else configs.WGMMA)[self.arch].costs

    @classmethod
    def configs_for(
        cls, arch: Arch, packing: Packing, variant: MarlinVariant
    ) -> Sequence[MarlinConfig]:
        listed = super().configs_for(arch, packing, variant)
        routings = ("sorted",) if variant.activation_dtype else ("sorted", "direct")
        has_small_blocks = packing.bits == 4 and not packing.lookup  # so half an SM holds enough
        is_few_rows = variant.routing in routings and has_small_blocks
        return (*listed, configs.FEW_ROWS) if is_few_rows else listed

    @classmethod
    def fit_config(
        cls, config: MarlinConfig, packing: Packing, variant: MarlinVariant
    ) -> MarlinConfig:
        """Also drop the widths that wgmma lacks for integer operands."""
        config = super().fit_config(config, packing, variant)
        if not variant.activation_dtype:
            return config
        return replace(config, widths=tuple(w for w in config.widths if w <= 32 or w % 16 == 0))

    @classmethod
    def direct_configs(cls, configs: Sequence[MarlinConfig]) -> list[MarlinConfig]:
        """Also keep every config that can split K across a cluster."""
        return [*super().direct_configs(configs), *(x for x in configs if x.sub_tiles == 1)]

    @property
    def claims(self) -> bool:
        """Whether tiles are uneven, and so are claimed from a counter."""
        return self.routing == "sorted"

    @property
    def counter_words(self) -> int:
        return 2 if self.claims else 0

    @property
    def splits_k(self) -> bool:
        """Whether a cluster can split K. Wide tiles cannot, and stage their output instead."""
        return self.sub_tiles == 1

    @property
    def operand_buffers(self) -> int:
        """The register buffers of dequantized weights.

        Narrow wgmmas are bound by latency, and have the registers to wait less often.
        """
        return 4 if self.sub_tiles == 1 and self.packing.bits == 4 else 2

    @property
    def merges_producers(self) -> bool:
        """Whether a gathering warp also loads the weights, which leaves room for a second one.

        One warp gathers a K block of 144 rows in 1.35 us on an H200, and their MMAs take less.
        """
        return self.tile_m > 64 and not self.packing.lookup

    @property
    def extended_wgmma(self) -> bool:
        return not set(self.widths) <= set(BASIC_WGMMA_WIDTHS)

    @cached_property
    def roles(self) -> Roles:
        consumer, producer = (224, 56) if self.resident_ctas == 1 else (96, 48)
        if self.activation_dtype and self.tile_m > 64:  # for the partial accumulators
            consumer, producer = 232, 40
        duty = None if self.merges_producers else "one thread loads weights by bulk copies"
        return self._roles(duty, consumer, producer, epilogue_warp=not self.splits_k)

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._stages()

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        even_rows = self.routing == "dense" and not self.splits_k
        tile_rows = Int32("tile_rows", "the tokens in a tile, at most kTileM")
        about = "tiles claimed and CTAs done; zero between launches"
        counters = Strided("counters", DataType.u32, 1, about, written=True)
        return (
            *self._arguments(),
            *([tile_rows] if even_rows else []),
            Int32("single_use", "whether each weight is expected to be read only once"),
            Int32("only_x_pending", "whether weights and routing may load before the PDL wait"),
            *([counters] if self.claims else []),
        )

    @cached_property
    def staged(self) -> Pipeline:
        """The pipeline to the epilogue warp. Padding rows by 16 bytes avoids bank conflicts."""
        rows = Tile(self.dtype, min(self.tile_m, WARP_THREADS), self.tile_n // (1 + self.gated) + 8)
        stages = 2 if self.gated or self.resident_ctas > 1 else 3
        staging = Buffer("staging", rows, stages, "the output, staged for the epilogue warp")
        consumer, epilogue = self.roles["consumer"], self.roles["epilogue"]
        return Pipeline("staged", (), (staging,), consumer, (epilogue,), by_warps=True)

    def _regions(self) -> list[Region]:
        tiles = self._work_queue()
        regions: list[Region] = [*self.pipeline.buffers, *tiles.buffers, self.pipeline, tiles]
        regions.append(Barriers("ending", 1, "the weights' producer is near a tile's end"))
        if self.folds_scales:
            table = Tile(DataType.u8, 256, 8)
            regions.append(Buffer("magnitudes", table, 1, "FP4's magnitudes under each scale"))
        if self.splits_k:
            return [*regions, *reduction_regions(self.tile_m, self.roles["consumer"])]
        return [*regions, *self.staged.buffers, self.staged]

    def launches(self, problem: MarlinProblem, machine: Machine) -> Iterator[Choice]:
        """A cluster computes one tile. Without clusters, the CTAs are persistent."""
        if self.tile_m < problem.block_rows:
            return
        heights = [self.tile_m]
        if not self.splits_k and problem.variant.routing == "dense":
            # Among the four largest widths, keep the smallest for each count of row blocks.
            counts = {ceil_div(problem.rows, height): height for height in self.widths[:-5:-1]}
            heights = list(counts.values())
        room, waves = machine.room(self.resident_ctas), 1 if machine.shared else 8
        for height in heights:
            most_tiles = max(problem.blocks(height)[1], 1) * ceil_div(problem.n, self.tile_n)
            yield self._launch(problem, machine, min(most_tiles, room), 1, height)
            if not self.splits_k or machine.batch_invariant:
                continue
            for splits in filter(machine.runs_cluster, SPLITS[1:]):
                if splits <= ceil_div(problem.k, BLOCK) and most_tiles * splits <= room * waves:
                    yield self._launch(problem, machine, most_tiles * splits, splits, height)

    def _launch(
        self, problem: MarlinProblem, machine: Machine, ctas: int, splits: int, tile_rows: int
    ) -> Choice:
        costs, resident = self.costs, self.resident_ctas
        blocks, columns = max(problem.blocks(tile_rows)[0], 1), ceil_div(problem.n, self.tile_n)
        k_blocks = ceil_div(ceil_div(problem.k, BLOCK), splits)
        rows = min(problem.rows / blocks, self.tile_m)
        width = next(width for width in self.widths if width >= rows)
        dequantize_us = costs.dequantize_us * cost.dequantize_work(problem.packing)
        block_us = together((dequantize_us, costs.multiply_us * width), costs.overlap)
        sms = usable_sms(machine.sm_count, splits, costs.cluster_packing)
        mean = blocks * columns * splits / sms
        per_sm = max(mean + costs.rounding * (math.ceil(mean) - mean), 1)  # on the busiest SM
        sharing = min(resident, math.ceil(mean))
        waves = ctas / machine.room(resident)  # under routing, many of these CTAs exit at once
        if self.routing == "dense":
            waves = math.ceil(ctas / (sms * resident))
        start_us = costs.start_us + costs.wave_us * max(waves - 1, 0)
        if problem.variant.routing != "dense" and not problem.variant.activation:
            # The down GEMM starts on the SMs that the gate/up GEMM leaves early, and fills them.
            sharing, per_sm = resident, max(per_sm, resident)
            start_us += costs.late_start_us if resident == 1 else 0
        if self.sub_tiles == 1 or resident > 1:
            paired = costs.paired if self.sub_tiles == 1 else costs.paired_wide
            block_us *= costs.alone if sharing == 1 else paired
        part_us = self.tile_n // SUB_TILE_CHANNELS * (k_blocks * block_us + rows * costs.store_us)
        part_us += costs.tile_us / resident + costs.reduce_us * math.log2(splits)

        weight_bytes = cost.weight_bytes(problem)
        out_bytes = 2 * problem.rows * problem.n // (2 if self.gated else 1)
        memory_us = (problem.active_experts * weight_bytes + out_bytes) / costs.memory_rate
        bounds = {
            "sm": per_sm * part_us,
            "l2": (blocks * weight_bytes + 2 * problem.rows * problem.k * columns) / costs.l2_rate,
            "memory": memory_us + costs.latency_us * per_sm * k_blocks / (self.stages * resident),
        }
        single_use = cost.single_use(problem, blocks)
        launch = {
            "ctas": ctas,
            "cluster_ctas": splits,
            "group_m": 1 if single_use else cost.RASTER_GROUP,
            "single_use": int(single_use),
            "tile_rows": tile_rows,
        }
        score = start_us + together(bounds.values(), costs.overlap)
        return Choice(self, launch_for(self, launch), score, {"start": start_us, **bounds})
