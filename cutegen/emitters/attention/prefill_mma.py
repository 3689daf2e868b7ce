"""The two prefill schedules that use mma.sync: fed by TMA, or by the warps' own cp.async."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.archs.arch import MMA_M, WARP_THREADS, Feature
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.configs import MmaPrefillConfig
from cutegen.emitters.attention.prefill import (
    MASK_WORD_KEYS,
    PREFILL,
    PrefillSpec,
    TmaPrefillSpec,
    atom_tiles,
)
from cutegen.emitters.attention.problem import Features

_ORDER_WORDS = 6  # the size of struct LongestFirst


@dataclass(frozen=True, kw_only=True)
class MmaPrefillSpec(PrefillSpec):
    warps: int
    warp_rows: int
    resident_ctas: int
    paired: bool

    @classmethod
    def fit_config(
        cls, config: MmaPrefillConfig, dtype: DataType, cache: DataType | None, features: Features
    ) -> MmaPrefillConfig:
        if features.masked and config.block_keys < MASK_WORD_KEYS:
            # Half of Q's rows make room for a block that fills a word of the packed mask.
            return replace(config, warps=config.warps // 2, block_keys=MASK_WORD_KEYS)
        if features.masked:
            stages = max(config.stages // 2, 1)
            keys = min(config.block_keys, 64 if config.dim <= 128 else 32)
            return replace(config, warp_rows=16, block_keys=keys, stages=stages)
        is_full = (config.dim, config.block_keys, config.resident_ctas) == (128, 32, 2)
        if features.mask_mod and is_full:
            # With a mask_mod's larger tile descriptors, two such CTAs would not fit in 100 KB.
            return replace(config, warp_rows=MMA_M)
        if config.warp_rows * config.block_keys <= 1024:
            return config
        if features.softcap or features.alibi or features.score_mod or features.mask_mod:
            return replace(config, block_keys=config.block_keys // 2)
        if cache and config.stages == 1:  # looking up pages while P is in registers would spill
            return replace(config, block_keys=config.block_keys // 2, stages=2)
        return config

    @property
    def tile_rows(self) -> int:
        return self.warps * self.warp_rows

    def _validate(self) -> None:
        super()._validate()
        self._require_among(
            warps=(2, 4, 8),
            warp_rows=(MMA_M, 2 * MMA_M),
            block_keys=(32, 64, 128) if self.masked or self.fp8 else (16, 32, 64, 128),
        )
        registers = self.warp_rows * (self.block_keys + self.dim_v) // WARP_THREADS
        require(
            registers <= 192,
            f"S and O take {self.warp_rows} x ({self.block_keys} + {self.dim_v}) / 32 = "
            f"{registers} registers a thread; at most 192 fit",
        )

    def _name_words(self) -> list[str]:
        return self._named(
            f"{self.tile_rows}x{self.block_keys}x{self.stages}",
            f"w{self.warps}",
            *(["paired"] if self.paired else []),
        )


@PREFILL.register(configs.PREFILL_MMA_TMA)
@dataclass(frozen=True, kw_only=True)
class MmaTmaPrefillSpec(MmaPrefillSpec, TmaPrefillSpec):
    template = "attention/prefill_mma_tma.cu.j2"
    needs = (Feature.TMA, Feature.REGISTER_REALLOCATION)

    @cached_property
    def roles(self) -> Roles:
        # With a window from head dim 256 on, the producers spill in 40 registers.
        return self._roles(self.warps, 56 if self.local and self.dim >= 256 else 40)

    def _validate(self) -> None:
        super()._validate()
        self._require_among(warps=(8,), resident_ctas=(1,), paired=(False,))


@PREFILL.register(configs.PREFILL_MMA_CP_ASYNC)
@dataclass(frozen=True, kw_only=True)
class MmaCpAsyncPrefillSpec(MmaPrefillSpec):
    template = "attention/prefill_mma.cu.j2"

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
            *([Int32("pages", "the pages in the cache")] if self.paged else []),
        )

    def _validate(self) -> None:
        super()._validate()
        self._require_among(stages=(1,) if self.masked else (1, 2))  # a mask steers V's copies
        if self.paired:  # the warps exchange P at the barrier between the QK and PV GEMMs
            self._require_among(stages=(1,), warp_rows=(MMA_M,), dim_v=(256,))

    def _regions(self) -> list[Region]:
        stored, order = self.cache or self.dtype, Tile(DataType.s32, WARP_THREADS, _ORDER_WORDS)
        bits = Tile(DataType.u32, self.tile_rows + self.warps, self.block_keys // 32)
        traded = Tile(DataType.u32, self.block_keys // 16 + 2, 4 * WARP_THREADS)
        return [
            atom_tiles("q", self.element, self.tile_rows, self.dim, 1),
            atom_tiles("k", stored, self.block_keys, self.dim, self.stages),
            atom_tiles("v", stored, self.block_keys, self.dim_v, self.stages),
            *(
                [Buffer("traded", traded, self.warps, "P, for the paired warp")]
                if self.paired
                else []
            ),
            Buffer("order", order, 1, "the tile scheduler's state"),
            self._work_queue(2),
            *([Buffer("bits", bits, 2, "a block of the mask")] if self.masked else []),
        ]
