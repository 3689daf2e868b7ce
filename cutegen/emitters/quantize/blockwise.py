"""The kernel that quantizes to FP8 with one scale per 1 x 128 or 128 x 128 block."""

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
    routed: bool = False  # a row is written to the permuted index of each of its assignments
    weighted: bool = False  # the assignment's router weight is folded into the scale

    @property
    def copies(self) -> bool:
        """Whether the input is quantized already, so that its codes and scales are only routed."""
        return bool(self.source == DataType.e4m3)

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, "each half warp takes 128 columns of a row at a time"),))

    @property
    def rows_at_once(self) -> int:
        return self.roles.warps * WARP_THREADS * VECTOR // BLOCK_COLUMNS

    @property
    def tile_rows(self) -> int:
        """The rows of a CTA. Two loads in flight per thread are enough to keep memory busy."""
        return max(self.block_rows, 2 * self.rows_at_once)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        weights = Strided("router_weights", DataType.f32, 1, "[rows * top_k]")
        scales = Strided("x_scale", DataType.f32, 2, "[rows, column blocks]")
        assignments: list[Argument] = [
            Strided("places", DataType.s32, 1, "[rows * top_k]: permuted indices into out, or -1"),
            *([weights] if self.weighted else []),
            *([scales] if self.copies else []),
            Int32("top_k", "assignments per row"),
        ]
        return (
            Strided("x", self.source, 3, "[batch, rows, columns]"),
            Strided("out", DataType.e4m3, 3, "[batch, rows, columns]", written=True),
            Strided("scale", DataType.f32, 3, "[batch, row blocks, column blocks]", written=True),
            Int32("rows", "the rows of one matrix"),
            Int32("columns", "the columns of one matrix"),
            *(assignments if self.routed else []),
        )

    def _validate(self) -> None:
        if not (self.copies and self.routed and not self.power_of_two):
            require_float("source", self.source)
        require(
            self.block_rows in BLOCK_ROWS, f"block_rows is {self.block_rows}; it must be 1 or 128"
        )
        require(
            (self.block_rows == 1 and self.aligned) if self.routed else not self.weighted,
            "only aligned rows can be routed, and only routed ones weighted",
        )

    def _name_words(self) -> list[str]:
        flags = {
            "pow2": self.power_of_two,
            "unaligned": not self.aligned,
            "routed": self.routed,
            "weighted": self.weighted,
        }
        options = [word for word, is_set in flags.items() if is_set]
        return [f"{self.block_rows}x{BLOCK_COLUMNS}", short_name(self.source), *options]

    def _regions(self) -> list[Region]:
        if self.block_rows == 1:
            return []
        tile = Tile(DataType.f32, self.rows_at_once, 1)
        return [Buffer("largest", tile, 1, "each half warp's largest magnitude")]
