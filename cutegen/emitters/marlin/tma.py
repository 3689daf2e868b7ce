"""The dense Marlin schedule whose activations come by TMA, and which splits K by stream-K."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from typing_extensions import Self

from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, Feature
from cutegen.core.arguments import Argument, Int32, TensorMap
from cutegen.core.choice import Choice, Machine, together
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import stream_k
from cutegen.emitters.marlin import configs, cost
from cutegen.emitters.marlin.packing import BLOCK, SUB_TILE_CHANNELS, Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.spec import SCHEDULES, WORK_QUEUE_STAGES, MarlinSpec

_BOX_ROWS = 32  # the tokens that one TMA load or store moves
_TILE_WORDS = 12  # the size of struct TileWork
_RASTER_ROWS = 2048  # the tokens that sweep the channels together, and so share weights in L2
_PARTS = (2, 4, 8)  # the equal splits of a tile that are tried


@SCHEDULES.register(configs.TMA)
@dataclass(frozen=True, kw_only=True)
class TmaMarlinSpec(MarlinSpec):
    """`stages` counts halves of a K block of activations. The weights have their own pipeline."""

    template = "marlin/tma.cu.j2"
    needs = (Feature.WGMMA,)
    counter_words = stream_k.MOST_CTAS

    @classmethod
    def serves(cls, packing: Packing, variant: MarlinVariant) -> bool:
        """TMA cannot gather rows, so only dense layers qualify, and those with no scale table."""
        is_dense = variant.routing == "dense" and not (variant.mapped or variant.row_weight)
        return is_dense and not (variant.activation_dtype or packing.row_bytes)

    def with_max_stages(self, budget: int) -> Self:
        """Deepen both pipelines, by two stages of activations for each one of weights."""
        both = 2 * self.pipeline.buffers[0].tile.nbytes + self._blocks.buffers[0].tile.nbytes
        spare = budget - self.shared.nbytes - 1024  # for the barriers of the new stages
        odd = spare % both >= self.pipeline.buffers[0].tile.nbytes
        return replace(self, stages=self.stages + spare // both * 2 + odd)

    @property
    def extended_wgmma(self) -> bool:
        return not set(self.widths) <= set(BASIC_WGMMA_WIDTHS)

    @property
    def staging_slots(self) -> int:
        """The boxes of output that each sub-tile can have on their way to memory."""
        return 2 if self.tile_m <= 2 * _BOX_ROWS else 4

    @cached_property
    def roles(self) -> Roles:
        warps = self.warpgroups * WARPGROUP_WARPS
        members = (
            Role("consumer", warps, "dequantize, multiply and store", 232),
            Role("scheduler", 1, "finds each tile's rows, channels and K blocks", 40),
            Role("weight_producer", 1, "producer: one thread loads weights by bulk copies", 40),
            Role("activation_producer", 1, "producer: one thread loads x by TMA", 40),
            Role("spare", 1, "completes the warpgroup", 40),
        )
        return Roles(members)

    @cached_property
    def pipeline(self) -> Pipeline:
        tile = Tile(self.dtype, self.tile_m, BLOCK // 2, swizzled=True)
        tokens = Buffer("tokens", tile, self.stages, "activations, for half of a K block")
        return Pipeline("stages", (tokens,), (), None, (self.roles["consumer"],), multicast=True)

    @cached_property
    def _blocks(self) -> Pipeline:
        tile = Tile(DataType.u8, self.tile_n // SUB_TILE_CHANNELS, self.packing.block_bytes)
        weights = Buffer("weights", tile, self.stages // 2 + 1, "a packed block per 64 channels")
        return Pipeline("blocks", (weights,), (), None, (self.roles["consumer"],))

    @cached_property
    def _out_box(self) -> Tile:
        """A sub-tile's output, in which a gate and an up channel have become one."""
        columns = SUB_TILE_CHANNELS // (2 if self.gated else 1)
        return Tile(self.dtype, _BOX_ROWS, columns, swizzled=True)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        maps = {
            "x": TensorMap("x", Tile(self.dtype, _BOX_ROWS, BLOCK // 2, True), "[rows, k]"),
            "out": TensorMap("out", self._out_box, "[rows, n / 2]" if self.gated else "[rows, n]"),
        }
        return (
            *(maps.get(x.name, x) for x in self._arguments()),
            Int32("only_x_pending", "whether the weights may load before the PDL wait"),
            Int32("tile_rows", "the tokens in a tile: a multiple of kBoxRows, and at most kTileM"),
            Int32("single_use", "whether each weight is expected to be read only once"),
            *stream_k.ARGUMENTS,
        )

    def _regions(self) -> list[Region]:
        boxes = self.warpgroups * self.staging_slots * self.sub_tiles
        staging = Buffer("staging", self._out_box, boxes, "the output, staged for TMA")
        about = "a tile's rows, channels and K blocks"
        work = Buffer("work", Tile(DataType.s32, 1, _TILE_WORDS), WORK_QUEUE_STAGES, about)
        readers = tuple(x for x in self.roles.members if x.name not in ("scheduler", "spare"))
        tiles = Pipeline("tiles", (), (work,), self.roles["scheduler"], readers)
        pipelines = self.pipeline, self._blocks, tiles
        return [*(x for pipeline in pipelines for x in pipeline.buffers), staging, *pipelines]

    def _validate(self) -> None:
        super()._validate()
        variant = MarlinVariant(*(getattr(self, name) for name in MarlinVariant._fields))
        require(
            self.serves(self.packing, variant),
            f"{self.template} takes only dense 16-bit activations, and weights with no scale table",
        )
        require(
            self.tile_m % _BOX_ROWS == 0,
            f"widths are {self.widths}; the last must be a multiple of {_BOX_ROWS}",
        )
        self._require_among(resident_ctas=(1,))

    def _name_words(self) -> list[str]:
        return [*super()._name_words(), "tma"]

    def launches(self, problem: MarlinProblem, machine: Machine) -> Iterator[Choice]:
        """The CTAs are persistent. Pairs of them share their activations, unless those are few."""
        # Among the widths of over half a tile, keep the smallest for each count of row blocks.
        heights = {ceil_div(problem.rows, x): x for x in self.widths[::-1] if 2 * x > self.tile_m}
        columns, k_blocks = ceil_div(problem.n, self.tile_n), ceil_div(problem.k, BLOCK)
        pairs = self.sub_tiles == 1 and columns > 1 and machine.runs_cluster(2)
        sizes = [1] if not pairs else [2, 1] if columns % 2 else [2]
        splits = not machine.batch_invariant and k_blocks <= INT32_MAX // stream_k.MOST_CTAS
        for row_blocks, height in heights.items():
            for size in sizes:
                room = min(machine.sm_count, self.counter_words // self.warpgroups) // size
                tiles = row_blocks * ceil_div(columns, size)
                yield self._launch(problem, height, size, min(tiles, room), 0)
                for least in _ranges(tiles % room, room, k_blocks) if splits else ():
                    clusters = min(ceil_div(tiles * k_blocks, least), room)
                    yield self._launch(problem, height, size, clusters, least)

    def _launch(
        self, problem: MarlinProblem, height: int, size: int, clusters: int, least: int
    ) -> Choice:
        """Score `clusters` of `size` CTAs, whose stream-K ranges have `least` K blocks."""
        costs, sub_tiles = configs.TMA[self.arch].costs, self.tile_n // SUB_TILE_CHANNELS
        row_blocks, k_blocks = ceil_div(problem.rows, height), ceil_div(problem.k, BLOCK)
        columns = ceil_div(problem.n, self.tile_n * size)
        tiles, rows = row_blocks * columns, min(problem.rows, height)
        waves, left = divmod(tiles, clusters)
        last_rows = problem.rows - (row_blocks - 1) * height
        width, last_width = (next(w for w in self.widths if w >= x) for x in (rows, last_rows))
        mean_width = width - (width - last_width) / row_blocks

        dequantize_us = costs.dequantize_us * cost.dequantize_work(problem.packing)
        block_us = sub_tiles * together((dequantize_us, costs.multiply_us * width), costs.overlap)
        tile_us = costs.tile_us + sub_tiles * rows * costs.store_us
        sm_us = (waves + bool(left)) * tile_us + waves * k_blocks * block_us
        sm_us += (least or k_blocks) * block_us if left else 0
        start_us = costs.start_us
        if least:  # The last CTA reads every split, and a range that spans two tiles adds one.
            parts = k_blocks / least + bool(k_blocks % least) * costs.straddling
            start_us += costs.fixup_us + sub_tiles * rows * (costs.write_us + costs.read_us * parts)

        weight_bytes = cost.weight_bytes(problem)
        moved_bytes = weight_bytes + 2 * problem.rows * (problem.n + problem.k)
        l2_bytes = row_blocks * weight_bytes + 2 * problem.rows * problem.k * columns
        work_us = tiles * size * k_blocks * block_us * mean_width / width
        bounds = {
            "sm": sm_us,
            "l2": l2_bytes / costs.l2_rate,
            "memory": moved_bytes / costs.memory_rate,
            "power": max(work_us * costs.power - costs.burst_us, 0),
        }
        launch = {
            "ctas": clusters * size,
            "cluster_ctas": size,
            "least_blocks": least,
            "group_m": _RASTER_ROWS // height,
            "single_use": int(row_blocks == 1),
            "tile_rows": height,
        }
        slots = (clusters + min(tiles, clusters)) * size if least else 0
        score = start_us + together(bounds.values(), costs.overlap)
        terms = {"start": start_us, **bounds}
        return Choice(self, launch, score, terms, slots * self.tile_m * self.tile_n)


def _ranges(tiles: int, clusters: int, k_blocks: int) -> list[int]:
    """Return the lengths of the stream-K ranges worth trying on a last wave of so many tiles."""
    even = max(ceil_div(tiles * k_blocks, clusters), 2)
    lengths = {even, *(ceil_div(k_blocks, parts) for parts in (*_PARTS, clusters // max(tiles, 1)))}
    shortest = max(even, k_blocks // (2 * _PARTS[-1]))
    return sorted(x for x in lengths if tiles and shortest <= x < k_blocks)
