"""Showing some rows and columns of a stored layer as if they were a whole, smaller layer.

Every format's reader then serves shards unchanged. A tensor is cut only if its shape is the one
that its name and the layer's scheme predict. Otherwise the layer is read whole, and its reader
either accepts it or names the fault.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import BITS, BLOCK
from cutegen.model.schemes import Scheme
from cutegen.nn import _stored
from cutegen.nn._accounting import LayerTensors
from cutegen.nn._tensors import Tensors

_CODES = "qweight", "weight_packed", "blocks", "weight"
_SCALES = "scales", *_stored.SCALES
_ZEROS = "qzeros", "weight_zero_point"
_ORDERS = "g_idx", "weight_g_idx"
_MXFP4_GROUP = 32
_LEAST_ROWS = 16  # of a tile: whole words of codes and zero points. Only FP8 has taller blocks.
_LEAST_FLOAT_ROWS = 8  # Floats have no words, but Python's time for lower tiles would dominate.


class CannotCut(Exception):
    """A layer reads a tensor whose layout is not known."""


class Axis(NamedTuple):
    """A stored dimension that runs along N or K, with `unit` rows or columns for each index."""

    along: str
    unit: int


Axes = tuple[Axis | None, ...]


@dataclass(frozen=True)
class Layout:
    """How a layer's tensors lie along its weight's rows and columns."""

    n: int
    k: int
    row_unit: int  # A window's rows start at a multiple of this.
    column_unit: int  # A window's columns start at a multiple of this.
    k_major: bool  # whether the file holds the codes as [K, N]
    axes: dict[str, Axes]  # by the tensor's name, without an expert dimension
    misshapen: set[str]  # the scales and zero points that have none of the predicted shapes
    plain_order: set[str]  # each `g_idx` of integer codes that only counts the groups
    shape_name: str  # the tensor that holds [N, K], or ""
    # A window alone would not show these facts about the whole matrix.
    real_zeros: bool  # whether the zero points count, although the scheme is symmetric
    amax: float | None = None  # the largest magnitude of floats that are quantized to NVFP4

    def around(self, rows: range, columns: range) -> tuple[range, range]:
        """Return the smallest window that holds these and cuts no word, group or block."""

        def widened(part: range, unit: int, size: int) -> range:
            return range(part.start // unit * unit, min(round_up(part.stop, unit), size))

        return widened(rows, self.row_unit, self.n), widened(columns, self.column_unit, self.k)

    def within_blocks(self, rows: int) -> "Layout":
        """Return a layout for windows of about this many rows, each inside one block of stored FP8.

        Such a window reads as a layer with one partial block. Its height divides the block's.
        """
        unit = self.row_unit
        while unit > max(rows, _LEAST_ROWS):
            unit //= 2
        return replace(self, row_unit=unit)


def _code_part(layer: LayerTensors, tensors: Tensors) -> str | None:
    return next((part for part in _CODES if layer.full_name(part) in tensors), None)


def stack_length(layer: LayerTensors, tensors: Tensors) -> int | None:
    """Return the number of experts that a layer's tensors hold, or None for a single matrix."""
    if (part := _code_part(layer, tensors)) is None:
        return None
    # gpt-oss's codes may have a further dimension, and its scales never do.
    outline = tensors.outline(layer.full_name("scales" if part == "blocks" else part))
    return len(outline) if outline.ndim == 3 else None


def layout_of(layer: LayerTensors, tensors: Tensors, scheme: Scheme) -> Layout | None:
    """Return a layer's layout, or None if its rows and columns cannot be read apart."""
    codes, stack = _code_part(layer, tensors), stack_length(layer, tensors) is not None
    if codes is None:
        return None
    names = {
        part: name
        for part in (*_CODES, *_SCALES, *_ZEROS, *_ORDERS, "bias", "weight_shape")
        if (name := layer.full_name(part)) in tensors
    }
    shapes = {part: tensors.outline(name).shape[stack:] for part, name in names.items()}
    outline = tensors.outline(names[codes])
    axes = _code_axes(layer, codes, outline, stack, scheme)
    transposed = stack and layer.is_inputs_first()
    if axes and transposed:
        axes = axes[::-1]
    if axes is None or len(axes) != len(shapes[codes]) or not outline.numel():
        return None
    sizes = {x.along: x.unit * size for x, size in zip(axes, shapes[codes], strict=True) if x}
    if "weight_shape" in names:  # K may not fill its last word
        stored = tensors[names["weight_shape"]]
        if stored.shape != (2,) or stored.is_floating_point():
            return None
        sizes = dict(zip("nk", stored.tolist(), strict=True))
    n, k, group = sizes["n"], sizes["k"], scheme.group
    orders = {names[x]: tensors[names[x]] for x in _ORDERS if x in names}
    plain = {x for x, values in orders.items() if _is_plain(values, k, scheme)}
    ordered = any(x not in plain and (values != -1).any() for x, values in orders.items())
    # Under act-order any column may be in any group, so a window keeps all of them.
    groups = Axis("k", group) if group and not ordered else None
    candidates: dict[str, list[Axes]] = {codes: [axes], "bias": [(Axis("n", 1),)]}
    candidates |= {part: [(Axis("k", 1),)] for part in _ORDERS}
    for part in (*_SCALES, *_ZEROS):
        candidates[part] = _group_axes(part, scheme, k, groups, transposed or codes == "qweight")

    def fits(option: Axes, part: str) -> bool:
        free = part == codes or (ordered and len(option) == 2 and any(option))
        return len(option) == len(shapes[part]) and all(
            size == ceil_div(sizes[axis.along], axis.unit) if axis else free or size == 1
            for axis, size in zip(option, shapes[part], strict=True)
        )

    found = {
        name: option
        for part, name in names.items()
        for option in reversed(candidates.get(part, []))
        if fits(option, part)
    }
    real_zeros = _has_real_zeros(tensors, names, scheme)
    # The zero points that seem real may be another expert's, or the padding of the last word.
    if names[codes] not in found or (real_zeros and (stack or n * BITS[scheme.code] % 32)):
        return None
    # Quantizing per channel takes a row's largest value, so it needs the whole row.
    column_unit = math.lcm(BLOCK, group or 1) if group or layer.is_quantized() else k
    k_major = axes[0] != Axis("n", 1)
    misshapen = {names[x] for x in (*_SCALES, *_ZEROS) if x in names} - set(found)
    has_blocks = scheme.blocks or (layer.is_quantized() and scheme.code == "fp8")
    least_rows = _LEAST_ROWS if layer.is_quantized() else _LEAST_FLOAT_ROWS
    units = BLOCK if has_blocks else least_rows, column_unit
    shape_name = names.get("weight_shape", "")
    return Layout(n, k, *units, k_major, found, misshapen, plain, shape_name, real_zeros)


def _group_axes(
    part: str, scheme: Scheme, k: int, groups: Axis | None, transposed: bool
) -> list[Axes]:
    """Return the shapes that scales or zero points may have."""
    units = [1, 32 // BITS[scheme.code]] if part in _ZEROS else [1]
    units += [BLOCK] if scheme.code == "fp8" else []
    options: list[Axes] = [(Axis("n", unit), groups) for unit in units]
    if transposed:
        options = [option[::-1] for option in options]
    if scheme.blocks:  # ModelOpt's
        options.append((Axis("n", BLOCK), None, groups, None))
    if k <= (scheme.group or k):
        options += [(Axis("n", 1), None), (Axis("n", 1),), (), (None,), (None, None)]
    return options


def _code_axes(
    layer: LayerTensors, part: str, outline: Tensor, stack: bool, scheme: Scheme
) -> Axes | None:
    bits, rows, shape = BITS[scheme.code], Axis("n", 1), outline.shape[stack:]
    if not layer.is_quantized():
        return rows, Axis("k", 1)
    if part == "qweight":
        if scheme.storage == "awq":
            return Axis("k", 1), Axis("n", 32 // bits)
        return (Axis("k", 32 // bits), rows) if scheme.storage.startswith("gptq") else None
    if part == "blocks" and len(shape) == 3:
        return (rows, Axis("k", _MXFP4_GROUP), None) if shape[2] * 2 == _MXFP4_GROUP else None
    if scheme.code == "int4" and outline.itemsize == 1:  # An integer for each code.
        return rows, Axis("k", 1)
    return rows, Axis("k", 8 * outline.itemsize // bits)


def _is_plain(g_idx: Tensor, k: int, scheme: Scheme) -> bool:
    if g_idx.is_floating_point() or not scheme.code.startswith("int"):
        return False
    return torch.equal(g_idx.long(), torch.arange(k, device=g_idx.device) // (scheme.group or k))


def _has_real_zeros(tensors: Tensors, names: dict[str, str], scheme: Scheme) -> bool:
    """Whether a symmetric layer's zero points count. A part of them could look like filler."""
    if "qzeros" not in names or scheme.zero_point:
        return False
    return not _stored.is_filler(tensors[names["qzeros"]], BITS[scheme.code])


class Window(Tensors):
    """A folder's tensors, cut to one expert of a stack and, given a layout, to rows and columns."""

    def __init__(
        self,
        tensors: Tensors,
        expert: tuple[int, int] | None,  # its index, and the stack's length
        cut: tuple[Layout, range, range] | None = None,
    ) -> None:
        vars(self).update(vars(tensors))
        self._expert, self._cut = expert, cut
        self._outer: Window | None = None
        self._held: dict[str, Tensor] = {}

    @property
    def layout(self) -> Layout | None:
        return self._cut[0] if self._cut else None

    def rows(self, rows: range) -> "Window":
        """Return a window on some of these rows. Such windows share one reading of the file."""
        assert self._cut is not None
        layout, _, columns = self._cut
        inner = Window(self, self._expert, (layout, rows, columns))
        inner._outer = self
        return inner

    def _held_rows(self, name: str, rows: range) -> Tensor:
        assert self._cut is not None
        if name not in self._held:
            self._held[name] = self[name]
        values, top = self._held[name], self._cut[1].start
        for dim, axis in enumerate(reversed(self._cut[0].axes[name]), 1):
            if axis and axis.along == "n":
                first = (rows.start - top) // axis.unit
                values = values.narrow(-dim, first, ceil_div(len(rows), axis.unit))
        return values

    def __getitem__(self, name: str) -> Tensor:
        whole, index = self.outline(name), []
        if self._expert is not None and whole.numel() > 1:
            expert, count = self._expert
            if len(whole) != count:
                raise CannotCut(name)
            index, whole = [slice(expert, expert + 1)], whole[0]
        if self._cut is None:
            return self.read(name, index)
        layout, rows, columns = self._cut
        if name == layout.shape_name:
            stored = self.read(name, index)
            return stored.new_tensor([len(rows), len(columns)])
        if name not in layout.axes:
            if whole.numel() > 1 or name in layout.misshapen:
                raise CannotCut(name)
            return self.read(name, index)
        if name in layout.plain_order:  # An empty `g_idx` means the same, and takes no memory.
            return self.read(name, [slice(0)])
        if self._outer is not None:
            return self._outer._held_rows(name, rows)
        for axis in layout.axes[name]:
            if axis is None:
                index.append(slice(None))
            else:
                part = rows if axis.along == "n" else columns
                index.append(slice(part.start // axis.unit, ceil_div(part.stop, axis.unit)))
        return self.read(name, index)
