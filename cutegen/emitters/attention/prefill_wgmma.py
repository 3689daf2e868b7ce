"""The prefill schedule that uses wgmma."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.roles import Roles
from cutegen.core.spec import require
from cutegen.emitters.attention.heads import BYTES
from cutegen.emitters.attention.prefill import TmaPrefillSpec

QUERY_HOMES = ("registers", "single", "double")


@dataclass(frozen=True, kw_only=True)
class WgmmaPrefillSpec(TmaPrefillSpec):
    template = "attention/prefill_wgmma.cu.j2"
    needs = (Feature.WGMMA,)

    warpgroups: int
    queries: str
    overlap: bool

    @property
    def transposes(self) -> bool:
        return self.fp8

    @property
    def widens(self) -> bool:
        return self.cache in BYTES

    @property
    def tile_rows(self) -> int:
        return WGMMA_M * self.warpgroups

    @property
    def queries_in_registers(self) -> bool:
        return self.queries == "registers"

    @property
    def query_buffers(self) -> int:
        return 1 + (self.queries == "double")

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
        return self._roles(WARPGROUP_WARPS * self.warpgroups)

    def _validate(self) -> None:
        super()._validate()
        require(
            self.queries in QUERY_HOMES,
            f"queries is {self.queries!r}; it must be one of {', '.join(QUERY_HOMES)}",
        )
        require(
            self.warpgroups in ((2,) if self.masked or self.widens else (2, 3)),
            f"warpgroups is {self.warpgroups}; it must be 2, or 3 without a boolean mask or an "
            "8-bit cache",
        )
        require(not (self.fp8 and self.overlap), "overlap is True; FP8 has no registers for it")
        sizes = (64, 128) if self.fp8 or self.masked else range(16, 257, 16)
        require(
            self.block_keys in sizes,
            f"block_keys is {self.block_keys}; it must be a multiple of 16 up to 256, and 64 or "
            "128 with FP8 or a boolean mask",
        )

    def _name_words(self) -> list[str]:
        sizes = f"{self.tile_rows}x{self.block_keys}x{self.stages}"
        return self._named(sizes, self.queries, *["serial"] * (not self.overlap))
