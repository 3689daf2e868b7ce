"""The grouped GEMM: a dense schedule with a scheduler of groups, and tiles of any height."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, PanelMap, Strided
from cutegen.core.dtypes import HALVES, DataType, short_name
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import activations
from cutegen.emitters.activations import ACTIVATIONS
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.spec import BLOCK, WARP_ROWS, GemmSpec

GROUPINGS = {
    "offsets": "[groups + 1] row offsets",
    "indices": "[m]: each row's group, or -1",
    "masked": "[groups]: the rows in use",
}
_NOTES = 3
_SHAPES = "[matrices, m, k]", "[groups, n, k]"


@dataclass(frozen=True, kw_only=True)
class GroupedSpec(GemmSpec):
    op = "grouped_gemm"
    counter_words = 2

    grouping: str
    activation: str | None = None  # with one, the result is quantised again
    gated: bool = False
    power_of_two: bool = False  # round the scales of that quantized result up to powers of two

    def _group_arguments(self) -> tuple[Argument, ...]:
        f32 = DataType.f32
        scales = Strided("out_scale", f32, 2, "[m, columns / 128]", written=True)
        return (
            Strided("out", self.out, 3, "[matrices, m, columns]", written=True),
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
        )

    def _validate_groups(self) -> None:
        self._require_among(
            grouping=tuple(GROUPINGS),
            tile_n=(256,) if self.gated else (128, 256),
            activation=ACTIVATIONS if self.gated else (None, *ACTIVATIONS),
            out=(DataType.e4m3,) if self.activation else HALVES,
            bias=(None, DataType.f32),
            accumulate=(False,),
            power_of_two=(False, True) if self.activation else (False,),
        )
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        activations.require_form(self.activation, self.gated)

    def _name_words(self) -> list[str]:
        return [
            self.grouping,
            f"{self.tile_m}x{self.tile_n}",
            f"{self.stages}stage",
            short_name(self.out),
            *["bias"] * bool(self.bias),
            *activations.name_words(self.activation, self.gated),
            *(["pow2"] if self.power_of_two else []),
        ]

    def _requantizing(self) -> list[Region]:
        largest = Tile(DataType.f32, self.tile_m, self.roles["consumer"].warps)
        return [Buffer("largest", largest, 1, "see requantize_columns")] * bool(self.activation)


@dataclass(frozen=True, kw_only=True)
class WgmmaGroupedSpec(GroupedSpec, PersistentSpec):
    template = "gemm/grouped.cu.j2"
    widths = tuple(range(16, 97, 16))  # of the wgmmas for a turned tile

    tile_m: int = BLOCK

    @property
    def _registers(self) -> tuple[int, int]:
        """A turned tile has both its slabs' partial sums in flight."""
        return (240, 24) if self.slabs > 1 else super()._registers

    @cached_property
    def roles(self) -> Roles:
        *busy, spare = super().roles.members
        scheduler = replace(spare, name="scheduler", warps=1, duty="claims and describes tiles")
        return Roles((*busy, scheduler, replace(spare, warps=1)))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(self.scale_span, multicast=True)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        return (
            PanelMap("a", a, _SHAPES[0]),
            PanelMap("a_part", a, f"a again, {WARP_ROWS} rows at a time"),
            PanelMap("b", b, _SHAPES[1]),
            PanelMap("out_map", self.staging.tile, "out, for whole boxes"),
            *self._group_arguments(),
            Int32("single_use", "whether the weights should be the first to leave L2"),
        )

    def _validate(self) -> None:
        self._validate_groups()
        self._require_among(tile_m=(BLOCK,), slab_n=(BLOCK,))

    def _regions(self) -> list[Region]:
        consumer, *loaders, scheduler, _ = self.roles.members
        work = Buffer("work", Tile(DataType.s32, 1, 8), _NOTES, "describes a tile")
        return [
            *super()._regions(),
            work,
            Pipeline("tiles", (), (work,), scheduler, (consumer, *loaders)),
            Barriers("ending", 1, "the tile loader nears a tile's end"),
            Buffer("claim", Tile(DataType.s32, 1, 4), 1, "see claim_pair"),
            Barriers("claimed", 1, "see claim_pair"),
            *self._requantizing(),
        ]


@dataclass(frozen=True, kw_only=True)
class MmaGroupedSpec(GroupedSpec, MmaGemmSpec):
    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            *(
                PanelMap(x.name, x.tile, about)
                if self.by_tma
                else Strided(x.name, DataType.e4m3, 3, about)
                for x, about in zip(self.pipeline.buffers, _SHAPES, strict=False)
            ),
            *self._group_arguments(),
            *[Int32("k", "columns")] * (not self.by_tma),
        )

    def _validate(self) -> None:
        self._validate_groups()
        self._validate_tile()

    def _regions(self) -> list[Region]:
        return [*super()._regions(), *self._requantizing()]
