"""The split-K wgmma schedule, for few tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.emitters.cluster_reduce import SPLITS, reduction_regions, usable_sms
from cutegen.emitters.gemm import configs, cost
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.gemm.spec import BLOCK, DENSE, SIZES, GemmSpec

# A margin against the largest clusters where they share both SMs and weights. On an H100 such a
# launch was never the fastest, and at 96 x 576 x 7168 it took 1.5 us longer than the model says.
_CROWDED_CLUSTERS_US = 1.0
# Smaller such clusters lose too, with more than 128 tokens: at 236 x 2112 x 4992 on an H200, one
# took 0.6 us longer than a launch that the model ranked behind it.
_CROWDED_ROWS_US = 0.5


@DENSE.register(configs.SPLIT_K)
@dataclass(frozen=True, kw_only=True)
class SplitKSpec(GemmSpec):
    """A swap-AB GEMM in which the CTAs of a cluster split K.

    One warpgroup has 64 weight rows on wgmma's M side, and `tile_m` tokens on its N side.
    """

    template = "gemm/split_k.cu.j2"
    needs = (Feature.WGMMA,)

    tile_n: int = WGMMA_M

    @cached_property
    def resident_ctas(self) -> int:
        """The CTAs whose shared memory fits on an SM. The kernel limits its registers to match."""
        return max(n for n in range(1, 5) if self.shared.nbytes <= self.target.shared_budget(n))

    @cached_property
    def roles(self) -> Roles:
        duty = "each multiplies, scales, reduces and stores 16 weight rows"
        return Roles((Role("consumer", WARPGROUP_WARPS, duty), *self._producers()))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(scale_span=self.tile_n)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        out = Strided("out", self.out, 2, "[m, n]", written=True)
        early = Int32("early_blocks", "the K blocks of constant weights to fetch before the wait")
        return (*self._input_arguments(), out, *SIZES, early, *self._epilogue_arguments())

    def _validate(self) -> None:
        super()._validate()
        require(
            self.tile_m in (8, 16, 32, 64), f"tile_m is {self.tile_m}; it must be 8, 16, 32 or 64"
        )
        require(self.tile_n == WGMMA_M, f"tile_n is {self.tile_n}; one warpgroup takes {WGMMA_M}")

    def _name_words(self) -> list[str]:
        return ["splitk", f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [
            *self.pipeline.buffers,
            self.pipeline,
            *reduction_regions(self.tile_m, self.roles["consumer"]),
        ]

    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        """A cluster computes one tile. Without clusters, the CTAs are persistent."""
        tiles = ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)
        room = machine.room(self.resident_ctas)
        for ctas in sorted({min(tiles, machine.sm_count), min(tiles, room)}):
            yield self._launch(problem, machine, ctas, splits=1)
        if machine.batch_invariant:  # the order of a token's sum must not depend on M
            return
        waves = 1 if machine.shared else 3
        for splits in filter(machine.runs_cluster, SPLITS[1:]):
            if splits <= ceil_div(problem.k, BLOCK) and tiles * splits <= room * waves:
                yield self._launch(problem, machine, tiles * splits, splits)

    def _launch(self, problem: GemmProblem, machine: Machine, ctas: int, splits: int) -> Choice:
        costs, tile = configs.SPLIT_K[self.arch].costs, (self.tile_m, self.tile_n)
        rows = ceil_div(problem.m, self.tile_m)
        parts = rows * ceil_div(problem.n, self.tile_n) * splits
        blocks = ceil_div(ceil_div(problem.k, BLOCK), splits)
        sms = usable_sms(machine.sm_count, splits, costs.cluster_packing)
        room = sms * self.resident_ctas

        # A CTA's parts run one after another, and the CTAs on one SM share its load bandwidth.
        block_us = costs.block_us[tile] + costs.latency_us / self.stages
        part_us = blocks * block_us + costs.store_us[tile]
        chain_us = math.ceil(parts / min(ctas, room)) * part_us
        part_bytes = blocks * BLOCK * (min(problem.m, self.tile_m) + self.tile_n)
        sharing: float = math.ceil(parts / sms)
        if 2 * ctas > room:  # CTAs take slots as the predecessor frees them, which is uneven
            sharing += costs.uneven_filling * max(self.resident_ctas - sharing, 0)
        intake_us = sharing * part_bytes / costs.sm_rate
        sm_us = together((chain_us, intake_us), costs.overlap)

        crowded = min(1.0, max(0.0, 2 * ctas - room) / min(ctas, room))
        start_us = costs.split_k_start_us + costs.late_start_us * crowded
        start_us += math.prod(tile) * costs.last_store_us + costs.reduce_us * math.log2(splits)
        if splits == SPLITS[-1] and rows > 1 and ctas > machine.sm_count:
            start_us += _CROWDED_CLUSTERS_US
        elif splits > 1 and problem.m > 2 * WGMMA_M and ctas > machine.sm_count:
            start_us += _CROWDED_ROWS_US
        sm_us += (math.ceil(ctas / room) - 1) * start_us  # each later wave pays the start again
        if rows == splits == 1 and parts > 2 * sms:
            # The CTAs of the last wave cannot draw the memory's whole bandwidth if they are few.
            last_wave = (parts - 1) % (ctas if parts > ctas else sms) + 1
            alone_us = max(blocks - 2 * self.stages, 0) * block_us
            start_us += costs.straggling * alone_us * max(1 - last_wave / sms, 0)
        return cost.scored(
            self,
            {"ctas": ctas, "cluster_ctas": splits},
            problem,
            costs,
            start_us=start_us,
            sm_us=sm_us,
            weight_reads=rows,
            memory_slowdown=costs.split_slowdown if splits > 1 else 1,
        )
