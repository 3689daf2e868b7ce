"""The two prefill schedules that use mma.sync: fed by TMA, or by the warps' own cp.async."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import MMA_M, WARP_THREADS, Feature
from cutegen.emitters.arguments import Argument, Int32, Strided
from cutegen.emitters.attention.spec import WORK, PrefillSpec, TmaSpec, panels
from cutegen.emitters.elements import DataType
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import require
from cutegen.emitters.tile import Buffer, Tile

_ORDER_WORDS = 6  # struct LongestFirst


@dataclass(frozen=True, kw_only=True)
class MmaSpec(PrefillSpec):
    warps: int
    warp_rows: int
    resident_ctas: int
    paired: bool

    @property
    def tile_rows(self) -> int:
        return self.warps * self.warp_rows

    def _validate(self) -> None:
        super()._validate()
        self._require_among(warps=(4, 8), warp_rows=(MMA_M, 2 * MMA_M), block_keys=(32, 64, 128))
        sums = self.warp_rows * (self.block_keys + self.dim_v) // WARP_THREADS
        require(
            sums <= 192,
            f"scores and sums take {self.warp_rows} x ({self.block_keys} + {self.dim_v}) / 32 = "
            f"{sums} registers a thread; at most 192 fit",
        )

    def _name_words(self) -> list[str]:
        return self._named(
            f"{self.tile_rows}x{self.block_keys}x{self.stages}",
            f"w{self.warps}",
            *["paired"] * self.paired,
        )


@dataclass(frozen=True, kw_only=True)
class MmaTmaSpec(MmaSpec, TmaSpec):
    template = "attention_mma_tma.cu.j2"
    needs = (Feature.TMA, Feature.REGISTER_TRADING)

    @cached_property
    def roles(self) -> Roles:
        # With a window at head dim 256, the loaders spill in 40 registers.
        return self._roles(self.warps, 56 if self.local and self.dim == 256 else 40)

    def _validate(self) -> None:
        super()._validate()
        self._require_among(warps=(8,), resident_ctas=(1,), paired=(False,))


@dataclass(frozen=True, kw_only=True)
class InStepSpec(MmaSpec):
    template = "attention_mma.cu.j2"

    @cached_property
    def roles(self) -> Roles:
        duty = f"{self.warp_rows} rows each, and a share of the copies"
        return Roles((Role("worker", self.warps, duty),), self.resident_ctas)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        types = self.dtype, self.cache or self.dtype, self.cache or self.dtype
        return (
            *map(Strided, "qkv", types, (4, 4, 4), self._shapes),
            *self._tile_arguments(),
            Int32("key_dim", "the columns of q"),
            *[Int32("pages", "of the cache")] * self.paged,
        )

    def _validate(self) -> None:
        super()._validate()
        self._require_among(stages=(1,) if self.masked else (1, 2))  # a mask steers V's copies
        if self.paired:  # the weights change hands at the barrier between the products
            self._require_among(stages=(1,), warp_rows=(MMA_M,), dim_v=(256,))
        require(Feature.DEPENDENT_LAUNCH not in self.target.features, "it has no dependent launch")

    def _regions(self) -> list[Region]:
        stored, order = self.cache or self.dtype, Tile(DataType.s32, WARP_THREADS, _ORDER_WORDS)
        bits = Tile(DataType.u32, self.tile_rows + self.warps, self.block_keys // 32)
        traded = Tile(DataType.u32, self.block_keys // 16 + 2, 4 * WARP_THREADS)
        return [
            panels("q", self.dtype, self.tile_rows, self.dim, 1),
            panels("k", stored, self.block_keys, self.dim, self.stages),
            panels("v", stored, self.block_keys, self.dim_v, self.stages),
            *[Buffer("traded", traded, self.warps, "for a warp's peer")] * self.paired,
            Buffer("order", order, 1, "the first warp's place among the tiles"),
            Buffer("work", WORK, 2, "describes a tile"),
            *[Buffer("bits", bits, 2, "a block of the mask")] * self.masked,
        ]
