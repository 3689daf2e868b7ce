"""The quantiser's kernel."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import WARP_THREADS
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile

BLOCK_COLUMNS = 128
BLOCK_ROWS = (1, 128)
VECTOR = 8  # adjacent columns per thread


@dataclass(frozen=True, kw_only=True)
class QuantizeSpec(Spec):
    op = "quantize_fp8"
    template = "quantize/blockwise.cu.j2"
    block_columns = BLOCK_COLUMNS
    vector = VECTOR

    source: DataType
    block_rows: int
    power_of_two: bool = False
    aligned: bool = True  # every thread's columns are one aligned vector, in and out
    routed: bool = False  # a row is written once for each of its routes, where those are sorted to
    weighted: bool = False  # and the route's weight joins its scale

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, "each half warp takes 128 columns of a row at a time"),))

    @property
    def rows_at_once(self) -> int:
        return self.roles.warps * WARP_THREADS * VECTOR // BLOCK_COLUMNS

    @property
    def tile_rows(self) -> int:
        """Two loads in flight per thread are enough to keep memory busy."""
        return max(self.block_rows, 2 * self.rows_at_once)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        routes: list[Argument] = [
            Strided("places", DataType.s32, 1, "[rows * top_k]: a route's row of out, or -1"),
            *[Strided("router_weights", DataType.f32, 1, "[rows * top_k]")] * self.weighted,
            Int32("top_k", "routes per row"),
        ]
        return (
            Strided("x", self.source, 3, "[batch, rows, columns]"),
            Strided("out", DataType.e4m3, 3, "[batch, rows, columns]", written=True),
            Strided("scale", DataType.f32, 3, "[batch, row blocks, column blocks]", written=True),
            Int32("rows", "of one matrix"),
            Int32("columns", "of one matrix"),
            *routes * self.routed,
        )

    def _validate(self) -> None:
        require_float("source", self.source)
        require(
            self.block_rows in BLOCK_ROWS, f"block_rows is {self.block_rows}; it must be 1 or 128"
        )
        require(
            (self.block_rows == 1 and self.aligned) if self.routed else not self.weighted,
            "only aligned rows can be routed, and only routed ones weighted",
        )

    def _name_words(self) -> list[str]:
        options = ["pow2"] * self.power_of_two + ["unaligned"] * (not self.aligned)
        options += ["routed"] * self.routed + ["weighted"] * self.weighted
        return [f"{self.block_rows}x{BLOCK_COLUMNS}", short_name(self.source), *options]

    def _regions(self) -> list[Region]:
        if self.block_rows == 1:
            return []
        tile = Tile(DataType.f32, self.rows_at_once, 1)
        return [Buffer("largest", tile, 1, "each half warp's largest magnitude")]
