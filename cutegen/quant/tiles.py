"""Working through a weight a tile of rows at a time, so that the intermediates stay small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen.emitters.marlin.packing import SUB_TILE_CHANNELS

_CPU_TILE_CODES = 1 << 19  # A tile and its intermediates stay in the processor's cache.
_CPU_LEAST_CODES = 1 << 16  # Below this, Python's time for each tile would dominate.
_TILES = 32  # Intermediates take up to 8 bytes for a code, so a tile is a small part of its weight.
_GPU_LEAST_CODES = 1 << 20  # At 2^24, a 15 MB int4 shard peaked at five times its size on an H200.


def tile_codes(device: torch.device, all_codes: int) -> int:
    """Return how many of a weight's codes to work on at once."""
    if device.type == "cpu":
        return min(max(all_codes // _TILES, _CPU_LEAST_CODES), _CPU_TILE_CODES)
    return max(all_codes // _TILES, _GPU_LEAST_CODES)


def tile_rows(codes: int, columns: int, unit: int) -> int:
    """Return a tile's height, in whole units."""
    return max(codes // (columns * unit), 1) * unit


class Tile(NamedTuple):
    """Some rows of one expert, or all rows of several."""

    experts: slice
    rows: slice

    def of(self, values: Tensor, order: Tensor | None = None) -> Tensor:
        """Return this tile of [experts, rows, ...] values.

        `order`, [experts, rows], first rearranges the rows. Where it is -1 the row is arbitrary.
        """
        if order is None:
            return values[self.experts, self.rows]
        values, rows = values[self.experts], order[self.experts, self.rows].clamp(min=0)
        firsts = torch.arange(len(rows), device=rows.device).unsqueeze(1) * values.shape[1]
        chosen = values.flatten(0, 1).index_select(0, (rows + firsts).flatten())
        return chosen.view(*rows.shape, *values.shape[2:])

    def pieces(self, height: int) -> Iterator["Tile"]:
        """Yield this tile's rows from top to bottom, at most `height` at a time."""
        for row in range(self.rows.start, self.rows.stop, height):
            yield Tile(self.experts, slice(row, min(row + height, self.rows.stop)))


def tiles(device: torch.device, experts: int, rows: int, columns: int) -> Iterator[Tile]:
    # Two sub-tiles at a time pack about 8% faster, but would be a large part of a low matrix.
    unit = SUB_TILE_CHANNELS * (2 if rows >= 2 * SUB_TILE_CHANNELS * _TILES else 1)
    height = tile_rows(tile_codes(device, experts * rows * columns), columns, unit)
    together = max(height // rows, 1)
    for expert in range(0, experts, together):
        for row in range(0, rows, height):
            yield Tile(slice(expert, expert + together), slice(row, min(row + height, rows)))
