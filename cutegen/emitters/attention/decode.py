"""The decode kernel: a few queries of each request, over a paged cache."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from cutegen._numbers import round_up
from cutegen.archs.arch import MMA_M
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention.heads import BYTES, NOTE_STAGES, HeadsSpec

WARP_ROWS = (MMA_M // 2, MMA_M)
_SEGMENT_WORDS = 12  # struct Segment
_REQUESTS = "line_shift", "group", "whole_steps", "item_cost"
_SIZES = {
    "tile_keys": (16, 32),
    "step_keys": (32, 64, 128, 256),
    "consumers": (2, 4, 8),
    "loaders": (2, 4),
    "warp_rows": WARP_ROWS,
}


@dataclass(frozen=True, kw_only=True)
class DecodeSpec(HeadsSpec):
    op = "decode"
    template = "attention/decode.cu.j2"
    most_ctas, counter_words, slots = 256, 272, 544  # of struct MergeTree

    tile_keys: int
    step_keys: int
    stages: int
    consumers: int
    loaders: int
    warp_rows: int = MMA_M  # or half that, for calls whose requests all have so few

    @property
    def item_rows(self) -> int:
        return MMA_M * min(self.consumers, 4) if self.warp_rows == MMA_M else self.warp_rows

    @property
    def parked_steps(self) -> int:
        """Of 16 columns of Q, which registers have no room for."""
        others = 84 + 8 * self.local if self.cache in BYTES else 72  # beside queries and sums
        wanted = self.warp_rows * (self.dim + 2 * self.dim_v) // 64 + others
        return round_up(max(wanted - self.roles.launch_registers, 0), 16) // 4

    @property
    def row_floats(self) -> int:
        """Of struct PartialRow."""
        return self.dim_v + 8

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (
                Role(
                    "consumer", self.consumers, f"{self.warp_rows} rows each, on some of the keys"
                ),
                Role("scheduler", 1, "a loader that also describes the CTA's segments"),
                Role("loader", self.loaders - 1, "gather K and V by cp.async"),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, Pipeline]:
        assert self.cache is not None
        consumer, scheduler, loader = self.roles.members
        span = math.gcd(self.dim, self.dim_v, 128 // byte_size(self.cache))
        tile = Tile(self.cache, self.step_keys * (self.dim + self.dim_v) // span, span, True)
        kv = Buffer("kv", tile, self.stages, f"{self.step_keys} keys in panels, K's and then V's")
        note = Tile(DataType.s32, 1, _SEGMENT_WORDS)
        work = Buffer("work", note, NOTE_STAGES, "describes a segment")
        return (
            Pipeline("stages", (), (kv,), replace(loader, warps=self.loaders), (consumer,)),
            Pipeline("tiles", (), (work,), scheduler, (consumer,)),
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        assert self.cache is not None
        return (
            Strided("q", self.dtype, 3, "[sequence, token, head]; columns are contiguous"),
            *(Strided(x, self.cache, 3, "[page, slot, KV head]; likewise") for x in "kv"),
            *self._shared_arguments(),
            Strided("workspace", DataType.f32, 1, "for parts: see MergeTree", written=True),
            Int32("pages", "of the cache"),
            Int32("key_dim", "the columns of q"),
            *(Int32(name, "see Requests") for name in _REQUESTS),
            Int32("follows_prefill", "see load_segments"),
        )

    def _validate(self) -> None:
        require(self.paged, "cache is None; decoding takes a paged cache")
        self._validate_heads(step=64)
        self._require_among(**_SIZES)

    def _name_words(self) -> list[str]:
        return self._named(
            f"{self.tile_keys}x{self.step_keys}x{self.stages}",
            f"w{self.consumers}l{self.loaders}",
            *[f"{self.warp_rows}row"] * (self.warp_rows < MMA_M),
        )

    def _regions(self) -> list[Region]:
        sums = Buffer(
            "sums",
            Tile(DataType.f32, self.warp_rows * self.consumers, self.row_floats),
            1,
            "each warp's",
        )
        return [*(ring.buffers[0] for ring in self.pipelines), sums, *self.pipelines]
