"""Collecting a weight from its tiles, in no more memory than it takes once it is packed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._numbers import ceil_div
from cutegen.emitters.marlin.packing import BITS
from cutegen.quant.tiles import Tile
from cutegen.quant.weight import QuantizedWeight


class StagedWeight(QuantizedWeight):
    """A loader's weight on its way to the packer. It can be packed once.

    A byte holds two 4-bit codes, one from each half of a row, and the packer unpacks them a tile
    at a time. Any other reader of `codes` gets all of them unpacked.
    """

    def __init__(self, stored: Tensor, columns: int, room: Tensor | None, **parts: Any) -> None:
        """`room` is the memory for the packed blocks, if the codes lie at its end."""
        self._stored, self._columns, self._room = stored, columns, room
        vars(self).update(parts)

    @property
    def codes(self) -> Tensor:  # type: ignore[override]
        return self._unpacked(self._stored)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self._columns))

    @property
    def device(self) -> torch.device:
        return self.scales.device

    def shard(self, dim: int, start: int, stop: int) -> Self:
        parts = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        shard: Any = QuantizedWeight(codes=self.codes, **parts).shard(dim, start, stop)
        return shard  # type: ignore[no-any-return]

    def _tile_of_codes(self, tile: Tile, rows: Tensor | None) -> Tensor:
        return self._unpacked(tile.of(self._stored, rows))

    def _unpacked(self, stored: Tensor) -> Tensor:
        if BITS[self.format] == 8:
            return stored
        halves = stored.new_empty(*stored.shape[:-1], 2, stored.shape[-1])
        torch.bitwise_and(stored, 0xF, out=halves[..., 0, :])
        torch.bitwise_right_shift(stored, 4, out=halves[..., 1, :])
        return halves.flatten(-2)[..., : self._columns]


def release(weights: Sequence[QuantizedWeight]) -> None:
    """Free the codes of the staged weights among these, which have been packed."""
    for weight in weights:
        if isinstance(weight, StagedWeight):
            del weight._stored


def own_codes(weight: QuantizedWeight) -> Tensor:
    """Return contiguous codes for the caller to keep. A staged weight gives up its own."""
    if isinstance(weight, StagedWeight) and weight._room is None:
        codes = weight.codes.contiguous()
        release([weight])
        return codes
    return weight.codes.clone(memory_format=torch.contiguous_format)


def empty_blocks(weight: QuantizedWeight, shape: tuple[int, ...]) -> Tensor:
    """Return the memory for a weight's packed blocks.

    A staged matrix is packed in place. Its codes lie at the end of that memory, and a packed row
    is no shorter than a staged one, so packing from the top never overwrites an unread row.
    """
    room = weight._room if isinstance(weight, StagedWeight) else None
    if room is not None and room.numel() == math.prod(shape):
        return room.view(shape)
    return torch.empty(shape, dtype=torch.uint8, device=weight.device)


def _grouping(weight: QuantizedWeight) -> tuple[int | None, int, int]:
    return weight.group_size, weight.group_offset, weight.scales.shape[-1]


class Stage:
    """Room for [experts, rows, columns] codes with their scales, which `put` fills tile by tile.

    An importer drops symmetric zero points and a plain `g_idx`. If only some tiles lack those,
    they are filled in again.
    """

    def __init__(self, experts: int, rows: int) -> None:
        self._shape = experts, rows
        self._room: Tensor | None = None
        self._parts: dict[str, Tensor] = {}
        # The plain and the act-order experts each have one grouping. A shard's two may differ.
        self._groupings: dict[bool, tuple[int | None, int, int]] = {}
        self._plain: dict[int, Tensor] = {}  # the columns' groups, for the experts without g_idx

    def takes(self, tile: QuantizedWeight) -> bool:
        """Return whether a tile has the same groups as those before it."""
        grouping = _grouping(tile)
        return self._groupings.setdefault(tile.g_idx is not None, grouping) == grouping

    def reserve(self, packed_bytes: int, device: torch.device) -> None:
        """Stage one matrix inside the memory that its packed blocks will take."""
        self._room = torch.empty(packed_bytes, dtype=torch.uint8, device=device)

    def put(self, expert: int, row: int, tile: QuantizedWeight) -> None:
        """Copy in a [1, rows, columns] tile, which starts at this expert and row."""
        if not self._parts:
            self._format, self._columns = tile.format, tile.shape[-1]
            width = ceil_div(self._columns * BITS[tile.format], 8)
            if self._room is None:
                self._stored = tile.codes.new_empty(*self._shape, width)
            else:
                self._stored = self._room[-self._shape[1] * width :].view(*self._shape, width)
        place = expert, slice(row, row + tile.shape[1])
        codes, stored = tile.codes[0], self._stored[place]
        width = stored.shape[1]
        stored.copy_(codes[:, :width])
        stored[:, : self._columns - width].add_(codes[:, width:], alpha=16)
        self._put_groups("scales", place, tile.scales[0], 0)
        if tile.zeros is not None:
            self._put_groups("zeros", place, tile.zeros[0], self._center)
        for name in ("g_idx", "global_scale"):
            if (values := getattr(tile, name)) is not None:
                if name not in self._parts:
                    self._parts[name] = values.new_empty(len(self._stored), *values.shape[1:])
                self._parts[name][expert] = values[0]
        if tile.g_idx is None:
            self._plain[expert] = next(iter(self._plain.values())) if self._plain else tile.groups()

    def weight(self, *, stack: bool) -> StagedWeight:
        """Return the result, with or without its expert dimension."""
        group_size, offset, groups = self._groupings[True in self._groupings]
        if "g_idx" in self._parts:
            for expert, plain in self._plain.items():
                self._parts["g_idx"][expert] = plain[0]
        if "zeros" in self._parts:
            self._widen("zeros", groups, self._parts["zeros"].dtype, self._center)
        parts = {name: x if stack else x[0] for name, x in self._parts.items()}
        return StagedWeight(
            self._stored if stack else self._stored[0],
            self._columns,
            self._room,
            format=self._format,
            group_size=group_size,
            group_offset=offset,
            **dict.fromkeys(("zeros", "g_idx", "global_scale")) | parts,
        )

    @property
    def _center(self) -> int:
        return 1 << (BITS[self._format] - 1)

    def _put_groups(self, name: str, place: tuple[int, slice], values: Tensor, fill: int) -> None:
        self._widen(name, values.shape[1], values.dtype, fill)
        self._parts[name][place][:, : values.shape[1]] = values

    def _widen(self, name: str, groups: int, dtype: torch.dtype, fill: int) -> None:
        """Make the scales or zero points hold at least this many groups, in at least this dtype."""
        if (old := self._parts.get(name)) is not None:
            dtype = dtype if dtype == old.dtype else torch.promote_types(dtype, old.dtype)
            if groups <= old.shape[2] and dtype == old.dtype:
                return
            groups = max(groups, old.shape[2])
        self._parts[name] = self._stored.new_full((*self._shape, groups), fill, dtype=dtype)
        if old is not None:
            self._parts[name][..., : old.shape[2]] = old
