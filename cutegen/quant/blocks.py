"""Writing a tile of a weight into the packed format's blocks."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._numbers import ceil_div
from cutegen.emitters.marlin.packing import BLOCK, PAIRS, SUB_TILE_CHANNELS, Packing


class TileCodes(NamedTuple):
    """Some rows of a tile's codes, as [experts, channels, columns] in the weight's own order."""

    codes: Tensor
    kept: Tensor | None  # NVFP4's mask for each packed group: 0 if its scale is zero, or else 0xF


class TileScales(NamedTuple):
    """A tile's scales and zero points, each as [experts, channels, packed groups]."""

    scales: Tensor | None
    zeros: Tensor | None


def interleaved(matrices: Sequence[Tensor]) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.stack(list(matrices), 2).flatten(1, 2)


def pad_rows(values: Tensor, count: int) -> Tensor:
    missing = values.new_zeros(len(values), count - values.shape[1], *values.shape[2:])
    return torch.cat([values, missing], 1) if missing.numel() else values


def column_order(packing: Packing, device: torch.device) -> Tensor:
    """Return a block's columns, in the order in which a pair of channels stores them."""
    return torch.tensor(_pair_layout(packing).columns, device=device)


class _PairLayout(NamedTuple):
    """`Packing.code_order` for pairs of channels, whose two codes of a column lie side by side."""

    columns: tuple[int, ...]
    runs: int  # A pair's codes are cut into runs, and the block holds all pairs' first runs first.


@cache
def _pair_layout(packing: Packing) -> _PairLayout:
    layout = packing.code_order
    channel, *modes = zip(layout.shape, layout.stride, strict=True)
    assert channel == (2, BLOCK)
    pairs = modes.index((PAIRS, 2 * BLOCK))
    columns = [0]
    for size, stride in modes[:pairs] + modes[pairs + 1 :]:
        columns = [index * stride + column for index in range(size) for column in columns]
    return _PairLayout(tuple(columns), math.prod(size for size, _ in modes[pairs + 1 :]))


def _paired(matrices: Sequence[Tensor], pairs: int, bits: int) -> Tensor:
    """Join each two adjacent channels' codes into one element: [experts, pairs, columns].

    Two matrices give one channel of each pair.
    """
    if len(matrices) == 1:
        padded = pad_rows(matrices[0], 2 * pairs)
        low, high = padded[:, ::2], padded[:, 1::2]
    else:
        low, high = (pad_rows(matrix, pairs) for matrix in matrices)
    if bits == 8:
        low, high = low.short(), high.view(torch.int8).short()
    return torch.add(low, high, alpha=1 << bits)


def put_codes(
    blocks: Tensor,
    pieces: Iterable[Sequence[TileCodes]],
    source: Tensor,
    thread_order: Tensor,
    packing: Packing,
) -> None:
    """Write a tile's codes with one gather along the rows, and one copy of whole runs.

    Both have long inner loops. A single permuted copy would move two bytes in each. `pieces` are
    the tile's rows from top to bottom, each with one entry for each matrix. All are read before
    `blocks` is written, so they may lie in it.
    """
    experts, subtiles, k_blocks, _ = blocks.shape

    def in_thread_order(index: Tensor) -> Tensor:
        by_block = index.reshape(len(index), -1, BLOCK)
        return by_block.index_select(2, thread_order).view(len(index), 1, -1)

    # Padded columns repeat a real one, and are only ever multiplied by zeros.
    columns, done = in_thread_order(source).clamp_(min=0), 0
    dtype = torch.int16 if packing.bits == 8 else torch.uint8
    codes = blocks.new_empty(experts, subtiles * PAIRS, source.shape[1], dtype=dtype)
    for parts in pieces:
        pairs = ceil_div(len(parts) * parts[0].codes.shape[1], 2)
        piece, done = codes[:, done : done + pairs], done + pairs
        joined = _paired([part.codes for part in parts], pairs, packing.bits)
        torch.gather(joined, 2, columns.expand_as(piece), out=piece)
        if masks := [part.kept for part in parts if part.kept is not None]:
            groups = torch.arange(source.shape[1], device=source.device) // (packing.group or 1)
            joined = _paired(masks, pairs, packing.bits)
            piece &= joined.gather(2, in_thread_order(groups.unsqueeze(0)).expand_as(piece))
        del parts, joined  # or two pieces would be unpacked at once
    codes[:, done:] = 0
    runs = _pair_layout(packing).runs
    words = codes.view(torch.int64).view(experts, subtiles, PAIRS, k_blocks, runs, -1)
    target = blocks[..., : packing.code_bytes].view(torch.int64).unflatten(3, (runs, PAIRS, -1))
    target.copy_(words.permute(0, 1, 3, 4, 2, 5))


def put_scales(records: Tensor, parts: Sequence[TileScales], packing: Packing) -> None:
    """Write a tile's scales and zero points into the blocks' ends, or into the table's rows."""
    experts, subtiles, count, _ = records.shape

    def put(target: Tensor, matrices: Sequence[Any]) -> None:
        pairs = subtiles * PAIRS
        if matrices[0].dtype == torch.uint8:
            nibbles = target.shape[3] < SUB_TILE_CHANNELS * packing.groups
            joined = _paired(matrices, pairs, 4 if nibbles else 8)
        else:
            padded = pad_rows(interleaved(matrices), 2 * pairs)
            both = padded.new_empty(experts, pairs, padded.shape[2], 2)
            both[..., 0], both[..., 1] = padded[:, ::2], padded[:, 1::2]
            joined = both.view(torch.int32)
        by_record = joined.reshape(experts, subtiles, PAIRS, count, -1).transpose(2, 3)
        target.view(joined.dtype).unflatten(3, (PAIRS, -1)).copy_(by_record)

    if packing.scale_bytes:
        put(records[..., : packing.scale_bytes], [part.scales for part in parts])
    if packing.zero_bytes:
        put(records[..., packing.scale_bytes :], [part.zeros for part in parts])
