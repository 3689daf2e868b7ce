"""What the GEMM schedules share, and the two that use wgmma, each declared once."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from cutegen import archs
from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.dtypes import DataType, byte_size, require_float, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.cluster_sum import cluster_sum

# A band this tall makes the tiles in flight about square, which is the least traffic from memory.
BAND_TOKENS = 2048
BLOCK = 128  # the side of a scale block, and the depth of a stage
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
SIZES = Int32("m", "tokens"), Int32("n", "weight rows"), Int32("k_blocks", "ceil(k / 128)")


@dataclass(frozen=True, kw_only=True)
class GemmSpec(Spec):
    op = "blockwise_gemm"

    tile_m: int  # tokens
    tile_n: int  # weight rows
    stages: int
    out: DataType = DataType.bf16
    bias: DataType | None = None
    accumulate: bool = False

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    def _pipeline(
        self, scale_span: int, multicast: bool = False, unrolled: bool = False
    ) -> Pipeline:
        def staged(name: str, tile: Tile, purpose: str) -> Buffer:
            return Buffer(name, tile, self.stages, purpose)

        spans = self.tile_n // scale_span
        return Pipeline(
            "stages",
            by_tma=(
                staged("a", Tile(DataType.e4m3, self.tile_m, BLOCK, swizzled=True), "tokens"),
                staged("b", Tile(DataType.e4m3, self.tile_n, BLOCK, swizzled=True), "weights"),
            ),
            by_threads=(
                staged("a_scale", Tile(DataType.f32, self.tile_m, 1), "one per token"),
                staged(
                    "b_scale", Tile(DataType.f32, spans, 1), f"one per {scale_span} weight rows"
                ),
            ),
            copier=self.roles["scale_loader"],
            consumers=(self.roles["consumer"],),
            multicast=multicast,
            unrolled=unrolled,
        )

    def _validate(self) -> None:
        require_float("out", self.out)
        if self.bias is not None:
            require_float("bias", self.bias)
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")

    def _input_arguments(self) -> list[Argument]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        return [
            TensorMap("a", a, "[m, k]"),
            TensorMap("a_tail", a, "a again, for a last tile that is not full", tail_of="a"),
            TensorMap("b", b, "[n, k]", multicast=self.pipeline.multicast),
            *self._factor_arguments(),
        ]

    def _factor_arguments(self) -> list[Argument]:
        return [
            Strided("a_scale", DataType.f32, 2, "[m, k_blocks]"),
            Strided("b_scale", DataType.f32, 2, "[ceil(n / 128), k_blocks]"),
            *([] if self.bias is None else [Strided("bias", self.bias, 1, "[n]")]),
        ]

    def _epilogue_words(self) -> list[str]:
        bias = [f"{short_name(self.bias)}bias"] if self.bias is not None else []
        return [f"{self.stages}stage", short_name(self.out), *bias, *["acc"] * self.accumulate]


def _loaders(registers: int | None = None) -> tuple[Role, Role]:
    return (
        Role("tile_loader", 1, "one thread loads A and B by TMA", registers),
        Role("scale_loader", 1, "copies both scales by cp.async, at any strides", registers),
    )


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
            *_loaders(loader),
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


@dataclass(frozen=True, kw_only=True)
class SplitKSpec(GemmSpec):
    """Few tokens. One warpgroup has 64 weight rows by tile_m tokens, and a cluster divides K."""

    template = "gemm/split_k.cu.j2"
    needs = (Feature.WGMMA,)

    tile_n: int = WGMMA_M

    @cached_property
    def resident_ctas(self) -> int:
        """How many fit on an SM by their shared memory; the kernel keeps its registers to match."""
        target = archs.get(self.arch)
        return max(n for n in range(1, 5) if self.shared.nbytes <= target.shared_budget(n))

    @cached_property
    def roles(self) -> Roles:
        duty = "each multiplies, scales, sums and stores 16 weight rows"
        return Roles((Role("consumer", WARPGROUP_WARPS, duty), *_loaders()))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(scale_span=self.tile_n)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        out = Strided("out", self.out, 2, "[m, n]", written=True)
        return (*self._input_arguments(), out, *SIZES)

    def _validate(self) -> None:
        super()._validate()
        require(
            self.tile_m in (8, 16, 32, 64), f"tile_m is {self.tile_m}; it must be 8, 16, 32 or 64"
        )
        require(self.tile_n == WGMMA_M, f"tile_n is {self.tile_n}; one warpgroup takes {WGMMA_M}")

    def _name_words(self) -> list[str]:
        return ["splitk", f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [
            *self.pipeline.buffers,
            self.pipeline,
            *cluster_sum(self.tile_m, self.roles["consumer"]),
        ]
