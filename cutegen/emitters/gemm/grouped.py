"""The grouped GEMM: the persistent schedule with a scheduler, and tiles of any height."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.emitters.arguments import Argument, Int32, PanelMap, Strided
from cutegen.emitters.elements import DataType, short_name
from cutegen.emitters.gemm.spec import BLOCK, WARP_ROWS, PersistentSpec
from cutegen.emitters.marlin.spec import ACTIVATIONS, HALF_TYPES
from cutegen.emitters.pipeline import Barriers, Pipeline
from cutegen.emitters.roles import Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import require
from cutegen.emitters.tile import Buffer, Tile

GROUPINGS = {
    "offsets": "[groups + 1] row offsets",
    "indices": "[m]: each row's group, or -1",
    "masked": "[groups]: the rows in use",
}
_NOTES = 3


@dataclass(frozen=True, kw_only=True)
class GroupedSpec(PersistentSpec):
    op = "grouped_gemm"
    template = "gemm_grouped.cu.j2"
    widths = tuple(range(16, 97, 16))  # of the wgmmas for a turned tile

    slab_n: int = BLOCK
    grouping: str
    activation: str | None = None  # with one, the result is quantised again
    gated: bool = False

    @cached_property
    def roles(self) -> Roles:
        *busy, spare = super().roles.members
        scheduler = replace(spare, name="scheduler", warps=1, duty="claims and describes tiles")
        return Roles((*busy, scheduler, replace(spare, warps=1)))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(self.scale_span)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        f32 = DataType.f32
        scales = Strided("out_scale", f32, 2, "[m, columns / 128]", written=True)
        return (
            PanelMap("a", a, "[matrices, m, k]"),
            PanelMap("a_part", a, f"a again, {WARP_ROWS} rows at a time"),
            PanelMap("b", b, "[groups, n, k]"),
            PanelMap("out_map", self.staging.tile, "[matrices, m, columns]"),
            Strided("out", self.out, 3, "the same", written=True),
            Strided("a_scale", f32, 3, "[matrices, m, k_blocks]"),
            Strided("b_scale", f32, 3, "[groups, ceil(n / 128), k_blocks]"),
            Strided("counts", DataType.s32, 1, GROUPINGS[self.grouping]),
            *[Strided("bias", f32, 2, "[groups, n]; columns are contiguous")] * bool(self.bias),
            *[scales] * bool(self.activation),
            Strided("counters", DataType.u32, 1, "see TileCounter", written=True),
            Int32("groups", "of the weights"),
            Int32("m", "rows of a matrix of A"),
            Int32("n", "weight rows"),
            Int32("k_blocks", "ceil(k / 128)"),
            Int32("band", "rows of tiles that sweep n together"),
            Int32("single_use", "whether the weights should be the first to leave L2"),
        )

    def _validate(self) -> None:
        for name, allowed in (
            ("grouping", tuple(GROUPINGS)),
            ("tile_m", (BLOCK,)),
            ("slab_n", (BLOCK,)),
            ("tile_n", (256,) if self.gated else (128, 256)),
            ("activation", ACTIVATIONS if self.gated else (None, *ACTIVATIONS)),
            ("out", (DataType.e4m3,) if self.activation else HALF_TYPES),
            ("bias", (None, DataType.f32)),
            ("accumulate", (False,)),
        ):
            value = getattr(self, name)
            require(value in allowed, f"{name} is {value}; it must be one of {allowed}")
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        require(self.gated or self.activation != "swigluoai", "swigluoai needs a gate")

    def _name_words(self) -> list[str]:
        return [
            self.grouping,
            f"{self.tile_m}x{self.tile_n}",
            f"{self.stages}stage",
            short_name(self.out),
            *["bias"] * bool(self.bias),
            *(["gated" * self.gated + self.activation] if self.activation else []),
        ]

    def _regions(self) -> list[Region]:
        consumer, *loaders, scheduler, _ = self.roles.members
        work = Buffer("work", Tile(DataType.s32, 1, 4), _NOTES, "describes a tile")
        largest = Tile(DataType.f32, self.tile_m, consumer.warps)
        return [
            *super()._regions(),
            work,
            Pipeline("tiles", (), (work,), scheduler, (consumer, *loaders)),
            Barriers("ending", 1, "the tile loader nears a tile's end"),
            *[Buffer("largest", largest, 1, "see requantize_columns")] * bool(self.activation),
        ]
