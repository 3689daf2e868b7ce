"""Reading one rank's part of a stored matrix, a tile at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from cutegen._errors import CheckpointError
from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import BLOCK
from cutegen.model.layers import Weight
from cutegen.model.schemes import Scheme
from cutegen.nn import _windows as windows
from cutegen.nn._accounting import LayerTensors
from cutegen.nn._assembly import Matrix
from cutegen.nn._tensors import Tensors
from cutegen.nn._windows import CannotCut, Layout, Window
from cutegen.quant import QuantizedWeight
from cutegen.quant.pack import packed_bytes
from cutegen.quant.staging import Stage
from cutegen.quant.tiles import tile_codes, tile_rows
from cutegen.quant.weight import stacked

# Each tile of a [K, N] tensor would pass over all its pages, so it is read in a few bands of tiles.
_BANDS, _BAND_TILES = 8, 2
_FLOAT_COST = 4  # Quantizing works in fp32, so a tile of floats has a quarter of the codes.
_FP8_TILES = 4  # FP8 codes need no unpacking, so their tile may have this many times the codes.
_LEAST_FLOAT_COLUMNS = 4 * BLOCK  # quantized at once, from a row of FP8 blocks


class StoredMatrix:
    """A stored layer, or a stack of experts, of which any part can be read.

    Args:
        tensors: The folder's tensors.
        name: The layer's name.
        scheme: The format that it is stored in or quantized to, or None if it has none.
        read: Reads and checks the layer, from the folder's tensors or from a window on them.
    """

    def __init__(
        self, tensors: Tensors, name: str, scheme: Scheme | None, read: Callable[[Tensors], Matrix]
    ) -> None:
        self._tensors, self._read = tensors, read
        layer = LayerTensors(tensors, name)
        self.where, self.device = layer.where, tensors.device
        self._is_quantized, self._weight_name = layer.is_quantized(), layer.full_name("weight")
        self._needs_amax = not self._is_quantized and scheme is not None and scheme.code == "nvfp4"
        self.experts = windows.stack_length(layer, tensors)
        self._layout = scheme and windows.layout_of(layer, tensors, scheme)
        self._all: Matrix | None = None
        if self._layout:
            self.n, self.k = self._layout.n, self._layout.k
        else:
            self.n, self.k = self._whole(0).weight.shape[-2:]

    def tiles(self, expert: int, rows: range, columns: range, codes: int) -> Iterator[Matrix]:
        """Yield a part of one matrix from top to bottom, in tiles of about this many codes."""
        start, layout = rows.start, self._layout
        if layout and self._needs_amax:
            amax = self._amax(expert, codes)
            layout = None if amax is None else replace(layout, amax=amax)
        if layout:
            width = len(layout.around(rows, columns)[1])
            if not self._is_quantized:
                codes //= _FLOAT_COST
            elif not layout.k_major:
                layout = layout.within_blocks(_FP8_TILES * codes // width)
            unit, height = layout.row_unit, tile_rows(codes, width, layout.row_unit)
            held, band = None, range(0)
            band_height = round_up(max(ceil_div(len(rows), _BANDS), _BAND_TILES * height), height)
            while start < rows.stop:
                top = start // unit * unit
                wanted = range(start, min(top + height, rows.stop))
                around = layout.around(wanted, columns)
                if layout.k_major and start not in band:
                    band = range(start, min(top + band_height, rows.stop))
                    held = self._window(expert, layout, band, columns)
                try:
                    if held:
                        tile = self._read(held.rows(around[0]))
                    elif unit == BLOCK and not self._is_quantized:
                        tile = self._quantized_blocks(expert, layout, *around, codes)
                    else:
                        tile = self._read(self._window(expert, layout, *around))
                except (CannotCut, CheckpointError):
                    break  # A message should give the shapes that are stored, not a window's.
                yield _part(tile, wanted, columns, *(x.start for x in around))
                start = wanted.stop
                del tile  # or two tiles would be unpacked at once
        if start < rows.stop:
            whole = self._whole(expert)
            if whole.weight.shape[-2:] != (self.n, self.k):
                raise CheckpointError(f"{self.where}'s tensors disagree about its shape")
            yield _part(whole, range(start, rows.stop), columns, 0, 0)

    def _amax(self, expert: int, count: int) -> float | None:
        """Return a matrix's largest magnitude, or None if it is not finite.

        NVFP4's global scale depends on every element, so all are read, `count` at a time.
        """
        height, width = self._tensors.outline(self._weight_name).shape[-2:]
        stack = [] if self.experts is None else [slice(expert, expert + 1)]
        amax, step = 0.0, tile_rows(count, width, unit=1)
        for row in range(0, height, step):
            values = self._tensors.read(self._weight_name, [*stack, slice(row, row + step)])
            extremes = [abs(float(x)) for x in values.aminmax()]
            if not all(map(math.isfinite, extremes)):
                return None
            amax = max(amax, *extremes)
        return amax

    def _quantized_blocks(
        self, expert: int, layout: Layout, rows: range, columns: range, codes: int
    ) -> Matrix:
        """Quantize floats to FP8 blocks. A block needs all its rows, so the columns are divided."""
        step = max(codes // (len(rows) * BLOCK) * BLOCK, _LEAST_FLOAT_COLUMNS)
        first = self._read(self._window(expert, layout, rows, columns[:step]))
        if len(columns) <= step:
            return first
        leading = first.weight.shape[:-1]
        values = first.weight.codes.new_empty(*leading, len(columns))
        scales = first.weight.scales.new_empty(*leading, ceil_div(len(columns), BLOCK))
        for left in range(0, len(columns), step):
            window = self._window(expert, layout, rows, columns[left : left + step])
            piece = self._read(window).weight if left else first.weight
            values[..., left : left + step] = piece.codes
            scales[..., left // BLOCK : (left + step) // BLOCK] = piece.scales
        return first._replace(weight=QuantizedWeight("fp8", values, scales, group_size=BLOCK))

    def _window(self, expert: int, layout: Layout, rows: range, columns: range) -> Window:
        return Window(self._tensors, self._pick(expert), (layout, *layout.around(rows, columns)))

    def _pick(self, expert: int) -> tuple[int, int] | None:
        return None if self.experts is None else (expert, self.experts)

    def _whole(self, expert: int) -> Matrix:
        """Return one matrix with all its rows and columns."""
        if self.experts is None:
            self._all = self._all or self._read(self._tensors)
            return self._all
        if self._all is None:
            try:
                return self._read(Window(self._tensors, self._pick(expert)))
            except (CannotCut, CheckpointError):
                self._all = self._read(self._tensors)
        return self._all.shard(0, range(expert, expert + 1))


def _part(matrix: Matrix, rows: range, columns: range, top: int, left: int) -> Matrix:
    """Return some rows and columns as a stack of one, from a window that starts at (top, left)."""
    matrix = matrix.shard(-2, range(rows.start - top, rows.stop - top))
    matrix = matrix.shard(-1, range(columns.start - left, columns.stop - left))
    bias = None if matrix.bias is None else matrix.bias.reshape(1, -1)
    if bias is not None and columns.start:  # The ranks' results are added, so one has the bias.
        bias = torch.zeros_like(bias)
    return matrix._replace(weight=stacked(matrix.weight), bias=bias)


def gather(
    source: Callable[[int], StoredMatrix], experts: range | None, rows: range, columns: range
) -> Matrix:
    """Read these rows and columns of some experts, or with None of a linear layer.

    `source` returns what holds an expert: its own layer, or the stack of all of them.
    """
    chosen = range(1) if experts is None else experts
    stage, bias, kinds, shapes = Stage(len(chosen), len(rows)), None, set(), set()
    for local, expert in enumerate(chosen):
        stored, row = source(expert), 0
        differs = f"{stored.where} and the experts before it differ in shape, format or bias"
        shapes.add((stored.n, stored.k))
        if len(shapes) > 1:
            raise CheckpointError(differs)
        codes = tile_codes(stored.device, len(chosen) * len(rows) * len(columns))
        for tile in stored.tiles(expert, rows, columns, codes):
            kinds.add((tile.scheme, tile.bias is None))
            if len(kinds) > 1 or not stage.takes(tile.weight):
                raise CheckpointError(differs)
            if (
                experts is None
                and not row
                and Weight.of(tile.scheme, rows, columns, stored.k).marlin
            ):
                stage.reserve(packed_bytes(tile.weight, len(rows)), stored.device)
            stage.put(local, row, tile.weight)
            if tile.bias is not None:
                if bias is None:
                    bias = tile.bias.new_empty(len(chosen), len(rows), dtype=torch.float32)
                bias[local, row : row + tile.weight.shape[1]] = tile.bias[0]
            row, scheme = row + tile.weight.shape[1], tile.scheme
            del tile  # or two tiles would be unpacked at once
    if experts is None and bias is not None:
        bias = bias[0]
    return Matrix(stage.weight(stack=experts is not None), bias, scheme)
