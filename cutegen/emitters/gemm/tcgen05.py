"""sm100's opt-in schedule on tcgen05 and tensor memory, for the dense and the grouped GEMM."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from typing_extensions import Self

from cutegen._numbers import ceil_div
from cutegen.archs import Arch
from cutegen.archs.arch import WARP_THREADS, Feature
from cutegen.core.arguments import Argument, AtomMap, Int32, Strided, TensorMap
from cutegen.core.choice import Choice, Machine, launch_for
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import BARRIER_BYTES, Barriers, Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.core.tmem import TMEM_COLUMNS, TMEM_LANES, TmemAddress, TmemBuffer, TmemPlan
from cutegen.emitters import stream_k
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.grouped import GROUPED, GroupedSpec
from cutegen.emitters.gemm.problem import DenseVariant, GemmProblem, GroupedProblem, GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK, DENSE, RASTER_GROUP_TOKENS, SIZES, GemmSpec
from cutegen.emitters.mma_costs import MmaCosts

_PROMOTION_WARPS = 8  # two for each quarter of the lanes
_MOST_PARTIAL_COPIES = 4
_WORK_QUEUE_STAGES = 3
_WORK_WORDS = 12  # the size of struct GemmWork
_STAGING_ROW_BYTES = 64  # rows of 128 bytes would cost the widest tile a stage
_MMA_MACS_PER_LANE = 64  # the tensor cores' FP8 multiply-adds, for each fp32 one of the SM


@DENSE.register(configs.TCGEN05)
@dataclass(frozen=True, kw_only=True)
class Tcgen05Spec(GemmSpec):
    """A persistent GEMM that promotes each K block from tensor memory to registers.

    The tile is that of one MMA, so a pair of CTAs shares it. Each CTA has 128 tokens on its lanes
    of tensor memory, or with `swap_ab` 128 weight rows.
    """

    template = "gemm/tcgen05.cu.j2"
    opt_in = Feature.TCGEN05
    needs = (Feature.CLUSTERS, Feature.REGISTER_REALLOCATION)
    counter_words = stream_k.MOST_CTAS

    cluster_ctas: int = 1
    swap_ab: bool = False

    @classmethod
    def from_config(
        cls,
        arch: Arch,
        config: configs.GemmConfig,
        variant: DenseVariant | GroupedVariant,
        debug: bool,
    ) -> Self:
        """Return the spec with as many stages, each with its scales, as shared memory holds."""
        fields = dataclasses.asdict(config) | variant._asdict()
        del fields["resident_ctas"]
        least = cls(arch=arch.name, debug=debug, stages=2, **fields)
        scale_bytes = sum(buffer.nbytes for buffer in least._scale_buffers) // least.stages
        stage_bytes = least.pipeline.tma_bytes + scale_bytes + 2 * BARRIER_BYTES
        padding = 16 + _MOST_PARTIAL_COPIES * BARRIER_BYTES
        more = (arch.shared_bytes - least.shared.nbytes - padding) // stage_bytes
        return replace(least, stages=least.stages + more)

    @property
    def schedule_name(self) -> str:
        return "_".join([super().schedule_name, *self._form_words()])

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swap_ab else self.tile_n

    @property
    def sub_tiles(self) -> int:
        """The number of N sub-tiles in a CTA, each with one weight scale."""
        return 1 if self.swap_ab else self.tile_n // BLOCK

    @property
    def own_columns(self) -> int:
        """A promotion thread's accumulators in each N sub-tile."""
        return self.mma_n // self.sub_tiles // 2

    @property
    def partial_copies(self) -> int:
        """How many K blocks the MMAs may be ahead. The scales' slots need fewer than `stages`."""
        return max(min(TMEM_COLUMNS // self.mma_n, _MOST_PARTIAL_COPIES, self.stages - 1), 1)

    @cached_property
    def tmem(self) -> TmemPlan:
        purpose = "one K block's partial accumulators"
        partial = TmemBuffer("partial", self.mma_n, self.partial_copies, purpose)
        return TmemPlan.of([partial], self.cluster_ctas)

    @cached_property
    def roles(self) -> Roles:
        # In the wider tiles, both kinds of accumulators exceed an even share of the registers.
        many, few = (224, 56) if self.mma_n >= 128 else (None, None)
        duty = "each promotes and stores 32 lanes of half the columns"
        return Roles((
            Role("promoter", _PROMOTION_WARPS, duty, many),
            Role("producer", 1, "loads A and B by TMA, and both scales by cp.async", few),
            Role("issuer", 1, "allocates tensor memory and issues the MMAs", few),
            Role("scheduler", 1, "writes tile descriptors to the work queue", few),
            *([Role("spare", 1, "gives up its registers", few)] if few else []),
        ))  # fmt: skip

    @cached_property
    def pipeline(self) -> Pipeline:
        def staged(name: str, rows: int, purpose: str) -> Buffer:
            tile = Tile(DataType.e4m3, rows // self.cluster_ctas, BLOCK, swizzled=True)
            return Buffer(name, tile, self.stages, purpose)

        return Pipeline(
            "stages",
            by_tma=(staged("a", self.tile_m, "activations"), staged("b", self.tile_n, "weights")),
            by_threads=(),
            copier=self.roles["producer"],
            consumers=(self.roles["issuer"],),
            mma_ctas=self.cluster_ctas,
        )

    @property
    def _scale_buffers(self) -> list[Buffer]:
        tokens, slots = self.tile_m if self.swap_ab else TMEM_LANES, 2 * self.stages
        return [
            Buffer("a_scale", Tile(DataType.f32, tokens, 1), slots, "one per token"),
            Buffer("b_scale", Tile(DataType.f32, self.sub_tiles, 1), slots, "one per N sub-tile"),
        ]

    @property
    def _staging(self) -> Buffer:
        """A box for each promotion warp. What is added after the transpose needs fp32 values."""
        dtype = DataType.f32 if self.accumulate or self.epilogue else self.out
        box = Tile(dtype, WARP_THREADS, _STAGING_ROW_BYTES // byte_size(dtype), swizzled=True)
        return Buffer("staging", box, _PROMOTION_WARPS, "the output, on its way to coalescing")

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        return (
            TensorMap("a", a, "[m, k]"),
            TensorMap("b", b, "[n, k]"),
            *self._factor_arguments(),
            Strided("out", self.out, 2, "[m, n]", written=True),
            *SIZES,
            Int32("group_m", "the rows of tiles in a raster group (GROUP_M)"),
            *stream_k.ARGUMENTS,
            *self._epilogue_arguments(),
        )

    def _validate(self) -> None:
        super()._validate()
        self._validate_tile()

    def _validate_tile(self) -> None:
        self._require_among(cluster_ctas=(1, 2))
        lanes = (TMEM_LANES * self.cluster_ctas,)
        if self.swap_ab:
            self._require_among(tile_n=lanes, tile_m=(16, 32, 64, 128)[self.cluster_ctas - 1 :])
        else:
            self._require_among(tile_m=lanes, tile_n=(128, 256))

    def _form_words(self) -> list[str]:
        return (["pair"] if self.cluster_ctas > 1 else []) + (["swap_ab"] if self.swap_ab else [])

    def _schedule_words(self) -> list[str]:
        return ["tcgen05", *(word.replace("_", "") for word in self._form_words())]

    def _name_words(self) -> list[str]:
        return [*self._schedule_words(), f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        promoter, producer, issuer, scheduler, *_ = self.roles.members
        descriptor = Tile(DataType.s32, 1, _WORK_WORDS)
        work = Buffer("work", descriptor, _WORK_QUEUE_STAGES, "a tile descriptor")
        return [
            *self.pipeline.buffers,
            *([] if self.swap_ab else [self._staging]),
            *self._scale_buffers,
            work,
            self.pipeline,
            Pipeline("tiles", (), (work,), scheduler, (promoter, producer, issuer)),
            Barriers("drained", self.partial_copies, "promotion has read a copy in tensor memory"),
            TmemAddress(),
        ]

    @property
    def costs(self) -> MmaCosts:
        """The cost constants, in which a pair counts as one SM that loads twice as fast."""
        costs = configs.TCGEN05[self.arch].costs
        return replace(costs, sm_rate=costs.sm_rate * self.cluster_ctas)

    @property
    def block_us(self) -> float:
        """The time of a K block's MMAs, or of its promotion if that is longer.

        An fp32 operation on a partial accumulator takes half as long as the 128 multiply-adds that
        made it. A swap-AB tile needs two such operations, since each column has its own scale.
        """
        multiply_us = BLOCK * TMEM_LANES * self.mma_n / self.costs.multiply_rate
        operations = 2.25 if self.swap_ab else 1  # with a load for every four scales
        return multiply_us * max(1, operations * _MMA_MACS_PER_LANE / BLOCK)

    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        m, n, k = problem.m, problem.n, problem.k
        tile_rows = ceil_div(m, self.tile_m)
        count = tile_rows * ceil_div(n, self.tile_n)
        out_bytes = m * n * byte_size(self.out) * (2 if self.accumulate else 1)
        tiles = self._tiles(count, count, k, m / tile_rows, k * (m + n) + out_bytes)
        return self._launches(tiles, machine, min(tile_rows, RASTER_GROUP_TOKENS // self.tile_m))

    def _tiles(
        self, expected: float, most: int, k: int, rows: float, memory_bytes: float
    ) -> stream_k.Tiles:
        return stream_k.Tiles(
            expected=expected,
            most=most,
            k_blocks=ceil_div(k, BLOCK),
            rows=rows,
            shape=(self.tile_m, self.tile_n),
            block_us=self.block_us,
            block_bytes=BLOCK * (self.tile_m + self.tile_n),
            memory_bytes=memory_bytes,
        )

    def _launches(self, tiles: stream_k.Tiles, machine: Machine, group_m: int) -> Iterator[Choice]:
        ctas = self.cluster_ctas
        if ctas > 1 and not machine.runs_cluster(ctas):
            return
        clusters = replace(machine, sm_count=min(machine.sm_count, stream_k.MOST_CTAS) // ctas)
        for choice in stream_k.launches(
            self, tiles, clusters, self.costs, stages=self.stages, group_m=group_m
        ):
            grid = {"ctas": choice.launch["ctas"] * ctas, "cluster_ctas": ctas}
            yield replace(choice, launch={**choice.launch, **grid})


@GROUPED.register(configs.GROUPED_TCGEN05)
@dataclass(frozen=True, kw_only=True)
class Tcgen05GroupedSpec(GroupedSpec, Tcgen05Spec):
    @classmethod
    def configs_for(
        cls, variant: GroupedVariant, table: tuple[configs.GemmConfig, ...]
    ) -> tuple[configs.GemmConfig, ...]:
        """An activation needs a regular tile, in which a thread has a token's gate and up."""
        regular = (x for x in table if isinstance(x, configs.Tcgen05Config) and not x.swap_ab)
        return tuple(x for x in regular if x.tile_n == 2 * BLOCK) if variant.activation else table

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        is_static = self.cluster_ctas > 1
        return (
            AtomMap("a", a, "[matrices, m, k]"),
            AtomMap("b", b, "[groups, n, k]"),
            *(x for x in self._group_arguments() if not (is_static and x.name == "counters")),
        )

    def _validate(self) -> None:
        self._validate_groups()
        self._validate_tile()
        require(not (self.activation and self.swap_ab), "an activation excludes swap_ab")

    def _name_words(self) -> list[str]:
        return [*self._schedule_words(), *super()._name_words()]

    def _regions(self) -> list[Region]:
        halves = Tile(DataType.f32, 2, TMEM_LANES)
        largest = Buffer("largest", halves, 2, "each token's amax in each half of an N sub-tile")
        return [*super()._regions(), *([largest] if self.activation else [])]

    def grouped_launches(self, problem: GroupedProblem, machine: Machine) -> Iterator[Choice]:
        """Yield the one launch, if it can run.

        It is scored for groups a standard deviation of random routing above and below the mean.
        """
        n, k, active = problem.n, problem.k, max(min(problem.groups, problem.rows), 1)
        rows, columns = problem.rows / active, ceil_div(n, self.tile_n)
        sizes = rows - math.sqrt(rows), rows + math.sqrt(rows)
        down = sum(max(math.ceil(size / self.tile_m), 1) for size in sizes) / len(sizes)
        most = (problem.most_rows // self.tile_m + min(problem.groups, problem.most_rows)) * columns
        memory_bytes = k * (problem.rows + active * n) + problem.rows * n * byte_size(self.out)
        tiles = self._tiles(active * down * columns, max(most, 1), k, rows / down, memory_bytes)
        boxes = {f"{x.name}_box": (1, x.tile.rows) for x in self.pipeline.by_tma}
        whole_tiles = replace(machine, batch_invariant=True)  # which rules stream-K out
        for choice in self._launches(tiles, whole_tiles, RASTER_GROUP_TOKENS // self.tile_m):
            yield replace(choice, launch=launch_for(self, {**choice.launch, **boxes}))
