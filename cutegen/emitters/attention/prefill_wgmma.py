"""The prefill schedule that uses wgmma."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.dtypes import TYPES_8_BIT, DataType
from cutegen.core.roles import Roles
from cutegen.core.spec import require
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.configs import WgmmaPrefillConfig
from cutegen.emitters.attention.prefill import PREFILL, TmaPrefillSpec
from cutegen.emitters.attention.problem import Features

_QUERY_STORAGE = ("registers", "single", "double")


def _with_spare_registers(
    config: WgmmaPrefillConfig, dtype: DataType, cache: DataType | None, features: Features
) -> WgmmaPrefillConfig:
    """Give up what costs a config the most registers, to make room for a function's loads."""
    if config.queries == "registers":
        return replace(config, queries="double", stages=2)
    if config.warpgroups == 3 and config.dim >= 128 and features.score_mod and features.mask_mod:
        return replace(config, warpgroups=2, overlap=dtype != DataType.e4m3)
    is_wide = config.dim > 256 or (config.dim_v > 192 and features.score_mod)
    if config.warpgroups == 3 or is_wide or cache in TYPES_8_BIT:
        return replace(config, overlap=False)
    return replace(config, block_keys=64) if config.dim_v > 128 else config


@PREFILL.register(configs.PREFILL_WGMMA)
@dataclass(frozen=True, kw_only=True)
class WgmmaPrefillSpec(TmaPrefillSpec):
    template = "attention/prefill_wgmma.cu.j2"
    needs = (Feature.WGMMA,)

    warpgroups: int
    queries: str
    overlap: bool

    @classmethod
    def fit_config(
        cls, config: WgmmaPrefillConfig, dtype: DataType, cache: DataType | None, features: Features
    ) -> WgmmaPrefillConfig:
        if features.needs_registers and not features.masked:
            return _with_spare_registers(config, dtype, cache, features)
        if not features.masked:
            return config
        eight_bit = dtype == DataType.e4m3 or cache in TYPES_8_BIT
        return replace(
            config,
            warpgroups=2,
            stages=2,
            block_keys=min(128 if config.dim <= 128 and not eight_bit else 64, config.block_keys),
            queries="single" if config.queries == "single" else "double",
            overlap=config.overlap and config.dim <= 256,
        )

    @property
    def transposes(self) -> bool:
        return self.fp8

    @property
    def upcasts(self) -> bool:
        return self.cache in TYPES_8_BIT

    @property
    def downcasts_queries(self) -> bool:
        """A function of the scores would need the rows' factors first, and has no registers."""
        return self.upcasts and self.dtype == DataType.bf16 and not self.folded_score

    @property
    def tile_rows(self) -> int:
        return WGMMA_M * self.warpgroups

    @property
    def queries_in_registers(self) -> bool:
        return self.queries == "registers"

    @property
    def query_buffers(self) -> int:
        return 2 if self.queries == "double" else 1

    @property
    def queries_first(self) -> bool:
        return self.queries != "single"

    @property
    def joins_tiles(self) -> bool:
        return self.queries_first and self.overlap

    @property
    def extended_wgmma(self) -> bool:
        return not {self.block_keys, self.dim_v} <= set(BASIC_WGMMA_WIDTHS)

    @cached_property
    def roles(self) -> Roles:
        # Above head dim 256, the warps that load and upcast an 8-bit cache spill in 40 registers.
        producer = 72 if self.dim > 256 and self.upcasts else 40
        return self._roles(WARPGROUP_WARPS * self.warpgroups, producer)

    def _validate(self) -> None:
        super()._validate()
        require(
            self.queries in _QUERY_STORAGE,
            f"queries is {self.queries!r}; it must be one of {', '.join(_QUERY_STORAGE)}",
        )
        require(
            self.warpgroups in ((2,) if self.masked or self.upcasts else (2, 3)),
            f"warpgroups is {self.warpgroups}; it must be 2, or 3 without a boolean mask or an "
            "8-bit cache",
        )
        require(not (self.fp8 and self.overlap), "overlap is True; FP8 has no registers for it")
        sizes = (64, 128) if self.fp8 else (32, 64, 128) if self.masked else range(16, 257, 16)
        require(
            self.block_keys in sizes,
            f"block_keys is {self.block_keys}; it must be a multiple of 16 up to 256: 64 or 128 "
            "with FP8, and 32, 64 or 128 with a boolean mask",
        )

    def _name_words(self) -> list[str]:
        sizes = f"{self.tile_rows}x{self.block_keys}x{self.stages}"
        return self._named(sizes, self.queries, *([] if self.overlap else ["serial"]))
