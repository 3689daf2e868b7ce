"""The split-KV decode kernel: a few queries of each request, over a paged cache."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import round_up
from cutegen.archs.arch import MMA_M
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.heads import WORK_QUEUE_STAGES, HeadsSpec
from cutegen.emitters.attention.problem import WARP_COLUMNS

WARP_ROWS = (MMA_M // 2, MMA_M)
_SPLIT_WORDS = 12  # the size of struct Split
_SIZES = {
    "tile_keys": (16, 32),
    "step_keys": (16, 32, 64, 128, 256),
    "consumers": (2, 4, 8),
    "producers": (2, 4),
}


def warp_heights(dim: int, dim_v: int) -> tuple[int, ...]:
    """Return the numbers of query rows whose Q and output fit in a warp's registers."""
    return WARP_ROWS if max(dim, dim_v) <= WARP_COLUMNS else WARP_ROWS[:1]


DECODE: Schedules["DecodeSpec", configs.DecodeTable] = Schedules("decode")


@DECODE.register(configs.DECODE)
@dataclass(frozen=True, kw_only=True)
class DecodeSpec(HeadsSpec):
    op = "decode"
    template = "attention/decode.cu.j2"
    most_ctas, counter_words, slots = 256, 272, 544  # the constants of struct MergeTree

    tile_keys: int
    step_keys: int
    stages: int
    consumers: int
    producers: int
    warp_rows: int = MMA_M  # or half that, if no request has more rows or registers are short

    @property
    def item_rows(self) -> int:
        """The most rows of a work item. Only the tallest warps divide rows among themselves."""
        tallest = self.warp_rows == warp_heights(self.dim, self.dim_v)[-1]
        return self.warp_rows * (min(self.consumers, 4) if tallest else 1)

    @property
    def parked_steps(self) -> int:
        """Number of 16-column slices of Q that stay in shared memory because registers are full."""
        # The registers that a thread needs beside those for Q and the accumulators.
        others = 84 + 8 * self.local if self.cache in TYPES_8_BIT else 72
        others += 16 * len(self.functors)
        wanted = self.warp_rows * (self.dim + 2 * self.dim_v) // 64 + others
        excess = round_up(max(wanted - self.roles.launch_registers, 0), 16)
        return min(excess // (self.warp_rows // 4), self.dim // 16)

    @property
    def takes_key_masks(self) -> bool:
        """Whether the mask may cover all keys, as `attention`'s does, and not just the new ones."""
        return self.masked and self.trimmed

    @property
    def hints_l2(self) -> bool:
        """Whether keys that are read once are marked to leave L2 first."""
        return self.target.evict_first_keys

    @property
    def row_floats(self) -> int:
        """The size of struct PartialRow, in floats."""
        return self.dim_v + 8

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (
                Role(
                    "consumer", self.consumers, f"{self.warp_rows} rows each, on some of the keys"
                ),
                Role("scheduler", 1, "a producer that also describes the CTA's splits"),
                Role("producer", self.producers - 1, "producers: gather K and V by cp.async"),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, Pipeline]:
        assert self.cache is not None
        consumer, scheduler, producer = self.roles.members
        span = math.gcd(self.dim, self.dim_v, 128 // byte_size(self.cache))
        tile = Tile(self.cache, self.step_keys * (self.dim + self.dim_v) // span, span, True)
        kv = Buffer("kv", tile, self.stages, f"{self.step_keys} keys of K and then of V")
        descriptor = Tile(DataType.s32, 1, _SPLIT_WORDS)
        work = Buffer("work", descriptor, WORK_QUEUE_STAGES, "a split's descriptor")
        return (
            Pipeline("stages", (), (kv,), replace(producer, warps=self.producers), (consumer,)),
            Pipeline("tiles", (), (work,), scheduler, (consumer,)),
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        assert self.cache is not None
        key_mask = Int32("is_key_mask", "whether the mask has one row, which covers all keys")
        single_use = Int32("single_use", "whether each key is expected to be read only once")
        return (
            Strided("q", self.dtype, 3, "[sequence, token, head]; columns are contiguous"),
            *(
                Strided(x, self.cache, 3, "[page, slot, KV head]; columns are contiguous")
                for x in "kv"
            ),
            *self._shared_arguments(),
            Strided("workspace", DataType.f32, 1, "the splits' partial results", written=True),
            Int32("pages", "the pages in the cache"),
            Int32("key_dim", "the columns of q"),
            Int32("head_group_shift", "log2 of the number of head groups, each with its own CTAs"),
            Int32("group", "the query heads of each KV head"),
            Int32("whole_steps", "a work item with no more KV stages than this is never split"),
            Int32("item_cost", "the cost of starting and ending a work item, in KV stages"),
            Int32(
                "follows_prefill",
                "whether this call's prefill kernel has already done the PDL wait",
            ),
            *([key_mask] if self.takes_key_masks else []),
            *([single_use] if self.hints_l2 else []),
        )

    def _validate(self) -> None:
        require(self.paged, "cache is None; decoding takes a paged cache")
        self._validate_heads(step=64)
        self._require_among(**_SIZES, warp_rows=warp_heights(self.dim, self.dim_v))
        require(
            self.tile_keys <= self.step_keys,
            f"tile_keys is {self.tile_keys}; it must be at most step_keys = {self.step_keys}",
        )

    def _name_words(self) -> list[str]:
        return self._named(
            f"{self.tile_keys}x{self.step_keys}x{self.stages}",
            f"w{self.consumers}l{self.producers}",
            *([f"{self.warp_rows}row"] if self.warp_rows < MMA_M else []),
        )

    def _regions(self) -> list[Region]:
        sums = Buffer(
            "sums",
            Tile(DataType.f32, self.warp_rows * self.consumers, self.row_floats),
            1,
            "each warp's accumulators",
        )
        return [*(pipeline.buffers[0] for pipeline in self.pipelines), sums, *self.pipelines]
