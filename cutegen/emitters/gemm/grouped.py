"""The grouped GEMM: a dense schedule with a scheduler of groups, and tiles of any height."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.core.arguments import Argument, AtomMap, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import activations
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK, WARP_ROWS, GemmSpec

GROUPINGS = {
    "offsets": "[groups + 1] row offsets",
    "indices": "[m]: each row's group, or -1",
    "masked": "[groups]: the rows in use",
    "psum": "[groups]: each group's end; the next starts on the following multiple of 128 rows",
}
_WORK_QUEUE_STAGES = 4  # the epilogue warp is a tile behind the consumers
_SHAPES = "[matrices, m, k]", "[groups, n, k]"


@dataclass(frozen=True, kw_only=True)
class GroupedSpec(GemmSpec, activations.Activated):
    op = "grouped_gemm"
    counter_words = 2

    grouping: str
    activation: activations.Activation | None = (
        None  # with one, the result is quantized to FP8 again
    )
    gated: bool = False
    power_of_two: bool = False  # round the scales of that quantized result up to powers of two

    @classmethod
    def configs_for(
        cls, variant: GroupedVariant, table: tuple[configs.GemmConfig, ...]
    ) -> tuple[configs.GemmConfig, ...]:
        """Return the configs that can serve a variant. Only the first is wide enough for a gate."""
        return table[:1] if variant.gated else table

    def _group_arguments(self) -> tuple[Argument, ...]:
        f32 = DataType.f32
        scales = Strided("out_scale", f32, 2, "[m, columns / 128]", written=True)
        bias = Strided("bias", f32, 2, "[groups, n]; columns are contiguous")
        return (
            Strided("out", self.out, 3, "[matrices, m, columns]", written=True),
            Strided("a_scale", f32, 3, "[matrices, m, k_blocks]"),
            Strided("b_scale", f32, 3, "[groups, ceil(n / 128), k_blocks]"),
            Strided("counts", DataType.s32, 1, GROUPINGS[self.grouping]),
            *([bias] if self.bias else []),
            *([scales] if self.activation else []),
            Strided(
                "counters",
                DataType.u32,
                1,
                "tiles claimed and CTAs done; zero between launches",
                written=True,
            ),
            Int32("groups", "the number of weight matrices"),
            Int32("m", "the rows of each matrix of A"),
            Int32("n", "weight rows"),
            Int32("k_blocks", "ceil(k / 128)"),
            Int32("group_m", "the rows of tiles in a raster group (GROUP_M)"),
            *self._activation_arguments(),
        )

    def _validate_groups(self) -> None:
        self._require_among(
            grouping=tuple(GROUPINGS),
            tile_n=(256,) if self.gated else (128, 256),
            out=(DataType.e4m3,) if self.activation else TYPES_16_BIT,
            bias=(None, DataType.f32),
            accumulate=(False,),
            epilogue=(None,),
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
            *(["bias"] if self.bias else []),
            *activations.name_words(self.activation, self.gated),
            *(["pow2"] if self.power_of_two else []),
        ]

    def _requantize_regions(self) -> list[Region]:
        largest = Tile(DataType.f32, self.tile_m, self.roles["consumer"].warps)
        purpose = "each token's largest magnitude in each warp"
        return [Buffer("largest", largest, 1, purpose)] if self.activation else []


GROUPED: Schedules[GroupedSpec, tuple[configs.GemmConfig, ...]] = Schedules(GroupedSpec.op)


@GROUPED.register(configs.GROUPED_WGMMA)
@dataclass(frozen=True, kw_only=True)
class WgmmaGroupedSpec(GroupedSpec, PersistentSpec):
    template = "gemm/grouped.cu.j2"
    widths = tuple(range(16, 97, 16))  # the wgmma widths of a swap-AB tile

    tile_m: int = BLOCK

    @property
    def _registers(self) -> tuple[int, int]:
        """A swap-AB tile has the partial accumulators of both N sub-tiles in flight."""
        return (240, 24) if self.sub_tiles > 1 else super()._registers

    @property
    def overlaps_stores(self) -> bool:
        """An activation function needs the registers of the partial accumulators."""
        return super().overlaps_stores and not self.activation

    @cached_property
    def roles(self) -> Roles:
        *busy, spare = super().roles.members
        duty = "claims tiles and writes their descriptors"
        return Roles((*busy, replace(spare, name="scheduler", duty=duty)))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(self.scale_span, multicast=True)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        return (
            AtomMap("a", a, _SHAPES[0]),
            AtomMap("a_part", a, f"a again, {WARP_ROWS} rows at a time"),
            AtomMap("b", b, _SHAPES[1]),
            AtomMap("out_map", self.out_box, "out again, for TMA stores of whole boxes"),
            AtomMap("out_part", self.out_box, f"out again, {WARP_ROWS} rows at a time"),
            *self._group_arguments(),
            Int32("single_use", "whether the weights should be the first to leave L2"),
        )

    def _validate(self) -> None:
        self._validate_groups()
        self._require_among(tile_m=(BLOCK,), sub_tile_n=(BLOCK,))

    def _regions(self) -> list[Region]:
        *readers, scheduler = self.roles.members
        work = Buffer("work", Tile(DataType.s32, 1, 8), _WORK_QUEUE_STAGES, "a tile descriptor")
        return [
            *super()._regions(),
            work,
            Pipeline("tiles", (), (work,), scheduler, tuple(readers)),
            Barriers("ending", 1, "the producer is near a tile's end"),
            Buffer("claim", Tile(DataType.s32, 1, 4), 1, "the tile pair that the cluster claimed"),
            Barriers("claimed", 1, "the claim has reached this CTA"),
            *self._requantize_regions(),
        ]


@GROUPED.register(configs.GROUPED_MMA)
@dataclass(frozen=True, kw_only=True)
class MmaGroupedSpec(GroupedSpec, MmaGemmSpec):
    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            *(
                AtomMap(x.name, x.tile, about)
                if self.by_tma
                else Strided(x.name, DataType.e4m3, 3, about)
                for x, about in zip(self.pipeline.buffers, _SHAPES, strict=False)
            ),
            *self._group_arguments(),
            *([] if self.by_tma else [Int32("k", "the columns of A and B")]),
        )

    def _validate(self) -> None:
        self._validate_groups()
        self._validate_tile()

    def _regions(self) -> list[Region]:
        return [*super()._regions(), *self._requantize_regions()]
