"""The kernel that quantizes Marlin's activations to MXFP4 or NVFP4."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.marlin.packing import BLOCK, FIXED_GROUPS, Packing

FORMATS = ("mxfp4", "nvfp4")


def takes_fp4(packing: Packing) -> bool:
    """Whether a weight is FP4 in even groups, so that activations can have its format."""
    return packing.code in FORMATS and not packing.lookup


@dataclass(frozen=True, kw_only=True)
class Fp4QuantizeSpec(Spec):
    op = "quantize_fp4"
    template = "marlin/fp4_quantize.cu.j2"
    block = BLOCK  # the columns of a record
    record_bytes = 80  # their codes, and then their scales, padded to 16 bytes

    source: DataType
    format: str
    packed: bool  # write records for the W4A4 GEMM, and not the rounded values in 16 bits

    @property
    def group(self) -> int:
        return FIXED_GROUPS[self.format]

    @property
    def out(self) -> DataType:
        return DataType.u8 if self.packed else self.source

    def out_columns(self, columns: int) -> int:
        """Return the width of the output for `columns` columns, the K offset included."""
        return ceil_div(columns, self.block) * (self.record_bytes if self.packed else self.block)

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "a warp or the whole CTA takes a token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        shape = f"[tokens, ceil((k_offset + columns) / 128) * {self.out_columns(1)}]"
        scale = Strided("scale", DataType.f32, 1, "[tokens]", written=True)
        return (
            Strided("x", self.source, 2, "[tokens, columns]"),
            Strided("out", self.out, 2, shape, written=True),
            *([scale] if self.packed else []),
            Int32("rows", "the tokens"),
            Int32("by_warps", "whether each warp has its own token"),
            Int32("columns", "the columns of x, a multiple of 8"),
            Int32("k_offset", "the K offset: zeros before the first column, a multiple of 8"),
        )

    def _validate(self) -> None:
        self._require_among(source=TYPES_16_BIT, format=FORMATS)

    def _name_words(self) -> list[str]:
        return [short_name(self.source), "to", self.format, "packed" if self.packed else "rounded"]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, 1, self.roles.warps)
        return [Buffer("largest", tile, 1, "each warp's largest magnitude")]
