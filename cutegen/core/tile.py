"""A tile in shared memory. Its CuTe layout, its size and its TMA box all follow from it."""

from dataclasses import dataclass

import pycute

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import DataType, byte_size

_SWIZZLE_ROWS = 8  # a swizzle pattern repeats after this many rows


@dataclass(frozen=True)
class Tile:
    """A row-major tile. With a swizzle, a row is exactly one swizzle span."""

    dtype: DataType
    rows: int
    columns: int
    swizzled: bool = False

    def __post_init__(self) -> None:
        if self.swizzled and (self.row_bytes not in (32, 64, 128) or self.rows % _SWIZZLE_ROWS):
            raise ArgumentError(
                f"a swizzled tile has {self.rows} rows of {self.row_bytes} bytes; it needs a "
                f"multiple of {_SWIZZLE_ROWS} rows of 32, 64 or 128 bytes"
            )

    @property
    def row_bytes(self) -> int:
        return self.columns * byte_size(self.dtype)

    @property
    def layout(self) -> pycute.Layout:
        return pycute.Layout((self.rows, self.columns), (self.columns, 1))

    @property
    def nbytes(self) -> int:
        return int(pycute.cosize(self.layout)) * byte_size(self.dtype)

    @property
    def swizzle_bytes(self) -> int:
        return self.row_bytes if self.swizzled else 0

    @property
    def swizzle(self) -> pycute.Swizzle:
        """The swizzle of byte offsets, in which a row's index permutes its 16-byte pieces."""
        return pycute.Swizzle(max(self.swizzle_bytes // 16, 1).bit_length() - 1, 4, 3)

    @property
    def alignment(self) -> int:
        if self.swizzled:
            return self.swizzle_bytes * _SWIZZLE_ROWS
        return 128 if self.nbytes % 128 == 0 else 16


@dataclass(frozen=True)
class Buffer:
    """`count` copies of a tile, back to back: pipeline stages, or one for each warp."""

    name: str
    tile: Tile
    count: int
    purpose: str

    @property
    def layout(self) -> pycute.Layout:
        """The layout from (row, column, copy) to an offset in elements."""
        one = self.tile.layout
        return pycute.make_layout(one[0], one[1], pycute.Layout(self.count, pycute.cosize(one)))

    @property
    def nbytes(self) -> int:
        return self.tile.nbytes * self.count

    @property
    def alignment(self) -> int:
        return self.tile.alignment
