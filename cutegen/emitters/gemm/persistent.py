"""The persistent wgmma schedule, for many tokens."""

import math
from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.gemm.spec import BLOCK, SIZES, WARP_ROWS, GemmSpec, producers


@dataclass(frozen=True, kw_only=True)
class PersistentSpec(GemmSpec):
    """Many tokens. A warpgroup has 64 of them, and crosses the tile slab_n columns at a time."""

    template = "gemm/persistent.cu.j2"
    needs = (Feature.WGMMA,)
    warpgroups = 2

    tile_m: int = warpgroups * WGMMA_M
    slab_n: int

    @property
    def slabs(self) -> int:
        return self.tile_n // self.slab_n

    @property
    def extended_wgmma(self) -> bool:
        return self.slab_n not in BASIC_WGMMA_WIDTHS

    @property
    def stores_early(self) -> bool:
        """Whether registers allow a slab's store while the next is still being multiplied."""
        return self.slabs > 1 and self.out != DataType.f32 and not self.accumulate

    @property
    def scale_span(self) -> int:
        """The tile's weight rows fall into runs of this many that never straddle two scales."""
        return math.gcd(self.slab_n, BLOCK)

    @property
    def accumulator_registers(self) -> int:
        """A thread's totals for the tile, and its partial sums for one slab."""
        return (self.tile_n + self.slab_n) // 2

    @property
    def _registers(self) -> tuple[int, int]:
        """A consumer's and a loader's."""
        return 232, 40

    @cached_property
    def roles(self) -> Roles:
        consumer, loader = self._registers
        duty = "each multiplies, scales and stores 16 tokens"
        return Roles((
            Role("consumer", self.warpgroups * WARPGROUP_WARPS, duty, consumer),
            *producers(loader),
            Role("spare", 2, "give up their registers and leave", loader),
        ))  # fmt: skip

    @cached_property
    def pipeline(self) -> Pipeline:
        # Narrow tiles wait for memory, so their deep rings must never skip a stage.
        return self._pipeline(self.scale_span, multicast=True, unrolled=self.tile_n >= BLOCK)

    @cached_property
    def staging(self) -> Buffer:
        """Each warp's 16 rows of one slab, as the widest swizzled boxes that divide it."""
        size = byte_size(self.out)
        span = next((span for span in (128, 64) if self.slab_n * size % span == 0), 0)
        box = Tile(self.out, WARP_ROWS, span // size or self.slab_n, swizzled=bool(span))
        count = self.roles["consumer"].warps * self.slab_n // box.columns
        return Buffer("staging", box, count, "output on its way to TMA")

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        previous = [Strided("previous", self.out, 2, "what out holds at first", view_of="out")]
        return (
            *self._input_arguments(),
            TensorMap("out", self.staging.tile, "[m, n]"),
            *previous * self.accumulate,
            *SIZES,
            Int32("band", "rows of clusters that sweep n together"),
        )

    def _validate(self) -> None:
        super()._validate()
        require(self.tile_m == 128, f"tile_m is {self.tile_m}; two warpgroups take 2 x 64 = 128")
        require(
            self.slab_n % 16 == 0 and self.tile_n % self.slab_n == 0 and self.tile_n <= 256,
            f"tile_n is {self.tile_n} and slab_n {self.slab_n}; a tile is at most 256 wide and "
            "made of whole slabs, each a multiple of 16 wide",
        )
        require(
            self.accumulator_registers <= 192,
            f"accumulators take ({self.tile_n} + {self.slab_n}) / 2 = "
            f"{self.accumulator_registers} registers a thread; at most 192 fit",
        )

    def _name_words(self) -> list[str]:
        slab = [f"slab{self.slab_n}"] * (self.slabs > 1)
        return ["persistent", f"{self.tile_m}x{self.tile_n}", *slab, *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [*self.pipeline.buffers, self.staging, self.pipeline]
