"""The two GEMM schedules, each declared once: tiles, roles, pipeline and arguments."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from cutegen import archs
from cutegen.archs.arch import WARP_THREADS, WARPGROUP_WARPS
from cutegen.emitters.arguments import Argument, Int32, Strided, TensorMap
from cutegen.emitters.elements import DataType, byte_size, require_float, short_name
from cutegen.emitters.pipeline import Barriers, Pipeline
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import Spec, require
from cutegen.emitters.tile import Buffer, Tile

BLOCK = 128  # the side of a scale block, and the depth of a stage
WGMMA_M = 64
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
MAX_SPLITS = 8  # the largest cluster that every Hopper card runs
_BASIC_WGMMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the others in extra headers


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
    def wgmma_n(self) -> int: ...

    @property
    @abstractmethod
    def scale_span(self) -> int:
        """The tile's weight rows fall into runs of this many that never straddle two scales."""

    @property
    def multicast(self) -> tuple[int, int]:
        """How many CTAs share a tile of A, and how many a tile of B."""
        return 1, 1

    @property
    def extended_wgmma(self) -> bool:
        return self.wgmma_n not in _BASIC_WGMMA_WIDTHS

    @cached_property
    def pipeline(self) -> Pipeline:
        def staged(name: str, tile: Tile, purpose: str) -> Buffer:
            return Buffer(name, tile, self.stages, purpose)

        spans = self.tile_n // self.scale_span
        return Pipeline(
            "stages",
            by_tma=(
                staged("a", Tile(DataType.e4m3, self.tile_m, BLOCK, True), "tokens"),
                staged("b", Tile(DataType.e4m3, self.tile_n, BLOCK, True), "weights"),
            ),
            by_cp_async=(
                staged("a_scale", Tile(DataType.f32, self.tile_m, 1), "one per token"),
                staged("b_scale", Tile(DataType.f32, spans, 1), f"one per {self.scale_span} weights"),
            ),
            copier=self.roles["scale_loader"],
            consumer=self.roles["consumer"],
            ctas=math.prod(self.multicast),
        )

    def _validate(self) -> None:
        require_float("out", self.out)
        if self.bias is not None:
            require_float("bias", self.bias)
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")

    def _roles(self, warpgroups: int, duty: str, registers: tuple[int, int] | None) -> Roles:
        consumer, loader = registers or (None, None)
        members = [
            Role("consumer", warpgroups * WARPGROUP_WARPS, duty, consumer),
            Role("tile_loader", 1, "one thread loads A and B by TMA", loader),
            Role("scale_loader", 1, "copies both scales by cp.async, at any strides", loader),
        ]
        if registers:
            members.append(Role("spare", 2, "give up their registers and leave", loader))
        return Roles(tuple(members))

    def _input_arguments(self) -> list[Argument]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        arguments: list[Argument] = [
            TensorMap("a", a.share(self.multicast[0]), "[m, k]"),
            TensorMap("b", b.share(self.multicast[1]), "[n, k]"),
            Strided("a_scale", DataType.f32, 2, "[m, k_blocks]"),
            Strided("b_scale", DataType.f32, 2, "[ceil(n / 128), k_blocks]"),
        ]
        if self.bias is not None:
            arguments.append(Strided("bias", self.bias, 1, "[n]"))
        return arguments

    def _size_arguments(self) -> list[Argument]:
        return [Int32("m", "tokens"), Int32("n", "weight rows"), Int32("k_blocks", "ceil(k / 128)")]

    def _epilogue_words(self) -> list[str]:
        bias = [f"{short_name(self.bias)}bias"] if self.bias is not None else []
        return [f"{self.stages}stage", short_name(self.out), *bias, *["acc"] * self.accumulate]


@dataclass(frozen=True, kw_only=True)
class PersistentSpec(GemmSpec):
    """Many tokens. A warpgroup works through its part of a tile one 64 x slab_n slab at a time."""

    template = "gemm_persistent.cu.j2"
    warpgroups = 2

    slab_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    partials: int = 1
    overlap: int = 1
    turns: bool = False

    @property
    def wgmma_n(self) -> int:
        return self.slab_n

    @property
    def slabs_m(self) -> int:
        return self.tile_m // (self.warpgroups * WGMMA_M)

    @property
    def slabs_n(self) -> int:
        return self.tile_n // self.slab_n

    @property
    def a_in_registers(self) -> bool:
        """Slabs side by side share their tokens, so those are read from shared memory only once."""
        return self.slabs_n > 1

    @property
    def scale_span(self) -> int:
        return math.gcd(self.slab_n, BLOCK)

    @property
    def multicast(self) -> tuple[int, int]:
        return self.cluster_n, self.cluster_m

    @cached_property
    def roles(self) -> Roles:
        duty = "multiply, scale and store 16 rows of each slab"
        return self._roles(self.warpgroups, duty, (240, 24))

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
            *self._size_arguments(),
            Int32("band", "rows of clusters that sweep n together"),
        )

    def _validate(self) -> None:
        super()._validate()
        require(self.tile_m in (128, 256), f"tile_m is {self.tile_m}; it must be 128 or 256")
        require(
            self.slab_n % 16 == 0 and self.tile_n % self.slab_n == 0 and self.tile_n <= 256,
            f"tile_n is {self.tile_n} and slab_n {self.slab_n}; a tile is at most 256 wide and "
            "made of whole slabs, each a multiple of 16 wide",
        )
        require(
            (self.cluster_m, self.cluster_n) in ((1, 1), (2, 1), (1, 2)),
            f"the cluster is {self.cluster_m} x {self.cluster_n}; it must have one or two CTAs",
        )
        require(
            self.slabs_m == 1 or self.slabs_n == 1,
            f"a warpgroup has {self.slabs_m} x {self.slabs_n} slabs; they must form one line",
        )
        totals, partial = self.slabs_m * self.tile_n // 2, self.slab_n // 2
        require(
            totals + partial <= 192,
            f"accumulators take {totals} + {partial} registers a thread; at most 192 fit",
        )

    def _name_words(self) -> list[str]:
        shape = [f"{self.tile_m}x{self.tile_n}", f"slab{self.slab_n}"]
        cluster = f"cluster{self.cluster_m}x{self.cluster_n}p{self.partials}o{self.overlap}t{int(self.turns)}"
        return ["persistent", *shape, cluster, *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [*self.pipeline.buffers, self.staging, self.pipeline]


@dataclass(frozen=True, kw_only=True)
class SplitKSpec(GemmSpec):
    """Few tokens. A warpgroup owns 64 weight rows by slab_m tokens, and a cluster divides K."""

    template = "gemm_split_k.cu.j2"
    scale_span = WGMMA_M

    slab_m: int

    @property
    def wgmma_n(self) -> int:
        return self.slab_m

    @property
    def warpgroups_m(self) -> int:
        return self.tile_m // self.slab_m

    @property
    def warpgroups_n(self) -> int:
        return self.tile_n // WGMMA_M

    @property
    def resident_ctas(self) -> int:
        """How many fit on an SM by their shared memory; the kernel keeps its registers to match."""
        target = archs.get(self.arch)
        return max(n for n in range(1, 5) if self.shared.nbytes <= target.shared_budget(n))

    @cached_property
    def roles(self) -> Roles:
        warpgroups = self.warpgroups_m * self.warpgroups_n
        # Two warpgroups with 128 accumulator registers each outgrow an even share.
        registers = (232, 40) if warpgroups == 2 and self.slab_m > 64 else None
        return self._roles(warpgroups, "multiply, scale, reduce and store 16 weight rows", registers)

    @cached_property
    def inbox(self) -> Buffer:
        """A slot holds 16 weight rows by 8 tokens, four values a lane, from one CTA."""
        slots = max(self.slab_m // 8, MAX_SPLITS)
        tile = Tile(DataType.f32, slots, WARP_THREADS * 4)
        return Buffer("inbox", tile, self.roles["consumer"].warps, "the cluster's partial sums")

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            *self._input_arguments(),
            Strided("out", self.out, 2, "[m, n]", written=True),
            *self._size_arguments(),
        )

    def _validate(self) -> None:
        super()._validate()
        require(
            self.slab_m in (8, 16, 32, 64, 128) and self.tile_m % self.slab_m == 0,
            f"tile_m is {self.tile_m} and slab_m {self.slab_m}; a tile is made of whole slabs of "
            "8, 16, 32, 64 or 128 tokens",
        )
        require(self.tile_n in (64, 128), f"tile_n is {self.tile_n}; it must be 64 or 128")
        require(
            self.warpgroups_m * self.warpgroups_n <= 2,
            f"the tile takes {self.warpgroups_m} x {self.warpgroups_n} warpgroups; at most 2 fit",
        )

    def _name_words(self) -> list[str]:
        shape = [f"{self.tile_m}x{self.tile_n}", f"slab{self.slab_m}"]
        return ["splitk", *shape, *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        delivered = Barriers("delivered", self.inbox.count, "one barrier for each warp's inbox")
        return [*self.pipeline.buffers, self.inbox, self.pipeline, delivered]
