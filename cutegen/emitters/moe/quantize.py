"""The kernel that quantizes the inputs of an expert layer's 8-bit MoE GEMMs."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.quantize.per_token import RANGES


@dataclass(frozen=True, kw_only=True)
class ExpertQuantizeSpec(Spec):
    op = "moe_quantize"
    template = "moe/quantize.cu.j2"
    run = 8  # the adjacent columns that a thread takes at a time
    runs_in_flight = 4

    source: DataType
    out: DataType
    blockwise: bool = False
    power_of_two: bool = False
    bounded: bool = False  # a dynamic scale covers at most `amax_limit`

    @property
    def range(self) -> int:
        return RANGES[self.out]

    @cached_property
    def roles(self) -> Roles:
        duty = "each half warp has one block" if self.blockwise else "row_warps warps share a row"
        return Roles((Role("worker", 8, duty),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        f32 = DataType.f32
        for_rows = (
            Strided("given", f32, 1, "[1]: the static scale, or null"),
            Strided("router_weights", f32, 1, "[rows]: factors on x, or null"),
            Int32("fan_out", "the rows of out that share a row of x"),
            Int32("row_warps", "the warps that share a row, a power of two"),
        )
        limit = Float32("amax_limit", "the most that a dynamic scale covers")
        scales = "[rows], rows of ceil(columns / 128)" if self.blockwise else "[rows]"
        return (
            Strided("x", self.source, 1, "rows of the columns"),
            Strided("out", self.out, 1, "[rows], rows of the columns", written=True),
            Strided("scale", f32, 1, scales, written=True),
            *(() if self.blockwise else for_rows),
            *([limit] if self.bounded else []),
            Int32("rows", "the rows of out"),
            Int32("columns", f"a multiple of {self.run}"),
            Int32("only_x_pending", "whether the routing and the weights are ready at launch"),
        )

    def _validate(self) -> None:
        self._require_among(
            source=(*TYPES_16_BIT, DataType.f32) if self.blockwise else TYPES_16_BIT,
            out=(DataType.e4m3,) if self.blockwise else tuple(RANGES),
            power_of_two=(False, True) if self.blockwise else (False,),
            bounded=(False,) if self.blockwise else (False, True),
        )

    def _name_words(self) -> list[str]:
        out = short_name(self.out) + ("block" if self.blockwise else "")
        options = ["pow2"] if self.power_of_two else ["bounded"] if self.bounded else []
        return [short_name(self.source), "to", out, *options]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.u32, 1, self.roles.warps)
        return [] if self.blockwise else [Buffer("largest", tile, 1, "each warp's amax, as bits")]
