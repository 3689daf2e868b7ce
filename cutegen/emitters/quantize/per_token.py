"""The kernel that quantizes Marlin's activations to 8 bits, with one scale per token."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile

RANGES = {DataType.s8: 127, DataType.e4m3: 448}


@dataclass(frozen=True, kw_only=True)
class PerTokenSpec(Spec):
    op = "quantize_tokens"
    template = "quantize/per_token.cu.j2"

    source: DataType
    out: DataType

    @property
    def range(self) -> int:
        return RANGES[self.out]

    @property
    def launches_early(self) -> bool:
        """Whether the GEMM may start before this kernel's PDL wait. Only wgmma's gains by that."""
        return Feature.WGMMA in self.target.features

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "a warp or the whole CTA takes a token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        pending = Int32("only_x_pending", "whether the routing and the weights are ready at launch")
        return (
            Strided("x", self.source, 2, "[tokens, columns]"),
            Strided("out", self.out, 2, "[tokens, k_offset + columns], padded to 16", written=True),
            Strided("scale", DataType.f32, 1, "[tokens]", written=True),
            Int32("rows", "the tokens"),
            Int32("by_warps", "whether each warp has its own token"),
            Int32("columns", "the columns of x, a multiple of 8"),
            Int32("k_offset", "the K offset: zeros before the first column, a multiple of 8"),
            *([pending] if self.launches_early else []),
        )

    def _validate(self) -> None:
        require_float("source", self.source)
        require(self.out in RANGES, f"out is {self.out}; it must be int8 or e4m3")

    def _name_words(self) -> list[str]:
        return [short_name(self.source), "to", short_name(self.out)]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, 1, self.roles.warps)
        return [Buffer("largest", tile, 1, "each warp's largest magnitude")]
