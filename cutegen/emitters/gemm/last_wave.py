"""The persistent wgmma schedule with stream-K for its last wave, for few tiles and a long K."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument, Int32
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import stream_k
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.persistent import PersistentSpec, TileGrid
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.gemm.spec import BLOCK, DENSE

_MOST_SPLITS = 8  # one CTA adds up all of a tile's splits
_MOST_SPLIT_WAVES = 2  # this bounds the workspace, to two tiles for each SM
_LEAST_BLOCKS = 2


@DENSE.register(configs.LAST_WAVE)
@dataclass(frozen=True, kw_only=True)
class LastWaveSpec(PersistentSpec):
    """The tiles that do not fill a last wave are split along K, all at the same blocks."""

    splits_last_wave = True
    counter_words = stream_k.MOST_CTAS

    @property
    def schedule_name(self) -> str:
        return f"{self.op}/last_wave"

    @property
    def overlaps_stores(self) -> bool:
        return False

    @cached_property
    def stores(self) -> Pipeline:
        purpose = "whether this CTA stores the tile"
        is_complete = Buffer("is_complete", Tile(DataType.s32, 1, 4), self.warpgroups, purpose)
        return replace(super().stores, by_threads=(*super().stores.by_threads, is_complete))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            *super().arguments,
            Int32("split_tiles", "the most cluster tiles that are split along K"),
            Int32("k_splits", "the splits of each such tile; at most k_blocks"),
            *stream_k.ARGUMENTS[1:],
        )

    def _name_words(self) -> list[str]:
        return ["streamk", *super()._name_words()[1:]]

    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        for grid in self.grids(problem, machine):
            left, most = grid.tiles % grid.room, problem.k // (BLOCK * _LEAST_BLOCKS)
            counts = {1}
            if left and not machine.batch_invariant:  # a token's sum must not depend on M
                fitting = (waves * grid.room // left for waves in range(1, _MOST_SPLIT_WAVES + 1))
                counts |= {max(min(splits, most, _MOST_SPLITS), 1) for splits in fitting}
                counts |= {splits for splits in (2, 4) if splits < max(counts)}
            for splits in sorted(counts):
                yield self.launch(problem, machine, grid, splits)

    def launch(self, problem: GemmProblem, machine: Machine, grid: TileGrid, splits: int) -> Choice:
        costs, k_blocks = configs.LAST_WAVE[self.arch].costs, ceil_div(problem.k, BLOCK)
        whole_waves, left = divmod(grid.tiles, grid.room)
        split_waves = ceil_div(left * splits, grid.room)
        waves = whole_waves + split_waves * ceil_div(k_blocks, splits) / k_blocks
        elements = self.tile_m * self.tile_n
        extra_us = 0.0
        if splits > 1:
            extra_us += split_waves * (costs.handover_us + elements * costs.partial_write_us)
            extra_us += (splits - 1) * elements * costs.partial_read_us
        clusters = min(grid.tiles * splits, grid.room)
        choice = self._scored(problem, machine, grid, clusters, waves, extra_us)
        split_tiles = left if splits > 1 else 0
        return replace(
            choice,
            launch={**choice.launch, "split_tiles": split_tiles, "k_splits": splits},
            workspace_floats=split_tiles * grid.cluster_ctas * splits * elements,
        )
