"""Packing a quantized weight into the format that the Marlin kernels read."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import BLOCK, MX_CODES, SUB_TILE_CHANNELS, Header, Packing
from cutegen.quant.blocks import (
    TileCodes,
    TileScales,
    column_order,
    interleaved,
    pad_rows,
    put_codes,
    put_scales,
)
from cutegen.quant.columns import Columns, plan_act_order_steps
from cutegen.quant.packed import PackedWeight, Parts
from cutegen.quant.staging import empty_blocks
from cutegen.quant.tiles import Tile, tile_codes, tile_rows, tiles
from cutegen.quant.weight import QuantizedWeight, check_type, stacked

# An MX scale is stored as bf16's exponent, and the matrix's largest is stored as the first number.
# That scale is 2^(the second number) times the epilogue's factor.
_MX_LARGEST = {"mxfp4": (253, 0), "mxfp8": (254, 7)}


def pack_weight(weight: QuantizedWeight) -> PackedWeight:
    """Pack a weight for `marlin_gemm`, or a stack of experts for `marlin_moe_gemm`.

    Packing runs on the weight's device. The result serves every target and batch size, with bf16
    or fp16 activations. Any N and K work, since odd sizes are padded inside it.

    Args:
        weight: [N, K] or [E, N, K], in any format.

    Returns:
        The packed weight. It shares no memory with `weight`.

    Raises:
        ArgumentError: `weight` is not a `QuantizedWeight`.

    Examples:
        >>> cutegen.pack_weight(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
        PackedWeight(int4g128, shape=[64, 256], device='cpu')
    """
    check_type("weight", weight)
    stack = stacked(weight)
    columns = Columns.of(stack)
    return pack([stack], None, columns, reads_packed_order=False, shape=tuple(weight.shape))


def pack(
    matrices: Sequence[QuantizedWeight],
    rows: Tensor | None,
    columns: Columns,
    *,
    reads_packed_order: bool,
    shape: tuple[int, ...],
) -> PackedWeight:
    """Pack one matrix, or gate and up with their channels interleaved. `rows` selects channels."""
    first, (n, k) = matrices[0], shape[-2:]
    packing = _packing(matrices, columns)
    size = _blocks_shape(first.shape[0], n, columns, packing)
    blocks = empty_blocks(first, size)
    factors = [_common_factor(matrix, packing) for matrix in matrices]
    table = None
    if packing.row_bytes:
        table = blocks.new_empty(*size[:2], first.scales.shape[-1], packing.row_bytes)

    _fill(blocks, table, matrices, rows, factors, columns, packing)
    if packing.group:
        channel_scale = factors[0].new_empty(size[0], 1, 2)
        channel_scale[..., 0], channel_scale[..., 1] = factors[0], factors[-1]
    else:
        scales = interleaved([select_rows(factor, rows) for factor in factors])
        channel_scale = pad_rows(scales, round_up(n, 8)).unflatten(1, (-1, 2)).clone()
    order, visits = _reading_order(columns, packing, reads_packed_order)
    header = Header(packing, n, k, 0 if reads_packed_order else columns.k_offset or 0)
    return PackedWeight(
        Parts(str(header), blocks, channel_scale, order, table, visits), shape=shape
    )


def packed_bytes(tile: QuantizedWeight, rows: int) -> int:
    """Return the blocks' size for a matrix of this many rows, with a tile's format and columns."""
    columns = Columns.of(tile)
    return math.prod(_blocks_shape(1, rows, columns, _packing([tile], columns)))


def _packing(matrices: Sequence[QuantizedWeight], columns: Columns) -> Packing:
    zeros = [matrix.zeros for matrix in matrices if matrix.zeros is not None]
    kind = "float" if any(z.is_floating_point() for z in zeros) else "int" if zeros else None
    return Packing(matrices[0].format, columns.group, kind)


def _blocks_shape(experts: int, n: int, columns: Columns, packing: Packing) -> tuple[int, ...]:
    k_blocks = columns.source.shape[1] // BLOCK
    return experts, ceil_div(n, SUB_TILE_CHANNELS), k_blocks, packing.block_bytes


def _fill(
    blocks: Tensor,
    table: Tensor | None,
    matrices: Sequence[QuantizedWeight],
    rows: Tensor | None,
    factors: Sequence[Tensor],
    columns: Columns,
    packing: Packing,
) -> None:
    (experts, channels, _), count, device = matrices[0].shape, len(matrices), blocks.device
    masked = packing.code == "nvfp4" and not all(x.scales.view(torch.uint8).all() for x in matrices)
    if rows is not None:
        in_place = torch.equal(rows, torch.arange(channels, device=device).expand(experts, -1))
        channels, rows = rows.shape[1], None if in_place else rows
    records = blocks[..., packing.code_bytes :] if table is None else table
    order = column_order(packing, device)
    # A tile has at least 64 channels. Where that is too many codes, it is unpacked in pieces.
    width = count * columns.source.shape[1]
    height = tile_rows(tile_codes(device, experts * channels * width), width, unit=2)
    for tile in tiles(device, experts, channels, width):
        start = count * tile.rows.start // SUB_TILE_CHANNELS
        place = tile.experts, slice(start, ceil_div(count * tile.rows.stop, SUB_TILE_CHANNELS))
        pieces = (
            [_codes(matrix, piece, rows, columns, masked) for matrix in matrices]
            for piece in tile.pieces(height)
        )
        put_codes(blocks[place], pieces, columns.source[tile.experts], order, packing)
        scales = [
            _recoded_scales(matrix, tile, rows, factor, columns, packing)
            for matrix, factor in zip(matrices, factors, strict=True)
        ]
        put_scales(records[place], scales, packing)


def _reading_order(
    columns: Columns, packing: Packing, reads_packed_order: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the permutation of x's columns and the act-order K steps. Either may be None."""
    if not packing.lookup:
        ordered = columns.k_offset is None and not reads_packed_order
        return columns.source[:, : columns.used].int().contiguous() if ordered else None, None
    if reads_packed_order:
        indices = torch.arange(columns.source.shape[1], device=columns.source.device)
        columns = replace(columns, source=indices.where(columns.source >= 0, -1))
    order, visits = plan_act_order_steps(columns, packing.window_rows)
    repeats = order.shape[1] > columns.used
    return order if repeats or not reads_packed_order else None, visits


def _common_factor(weight: QuantizedWeight, packing: Packing) -> Tensor:
    """Return the epilogue's fp32 factor: [experts, channels], or [experts, 1] with group scales.

    Dividing it out of the group scales keeps the dequantized weights within fp16's range.
    """
    if not packing.group:
        return weight.scales.detach()[..., 0].float()
    if weight.global_scale is not None:
        return weight.global_scale.detach()[:, None] * 2.0**7
    scales = weight.scales.detach()
    if scales.is_meta:
        return scales.new_empty(len(scales), 1, dtype=torch.float32)
    # Python works out the few exponents. Torch's abs, frexp and pow page in about 0.8 MB of code.
    highest = scales.amax((1, 2)).tolist()
    if packing.code in MX_CODES:
        exponents = [x - 127 - _MX_LARGEST[packing.code][1] for x in highest]
    else:  # the largest scale becomes 64 to 128, and 448 times that is still an fp16
        extremes = zip(scales.amin((1, 2)).tolist(), highest, strict=True)
        exponents = [max(math.frexp(max(-low, high))[1] - 7, -126) for low, high in extremes]
    return torch.tensor([[2.0**x] for x in exponents], dtype=torch.float32, device=scales.device)


def _in_packed_order(values: Tensor, tile: Tile, columns: Columns) -> Tensor:
    """Return a tile's [experts, channels, groups] values for each of the packed groups."""
    groups = columns.source_group[tile.experts].clamp(min=0).unsqueeze(1)
    return values.gather(2, groups.expand(-1, values.shape[1], -1))


def _clear_absent(values: Tensor | None, tile: Tile, rows: Tensor | None) -> None:
    if values is not None and rows is not None:
        values.masked_fill_((tile.of(rows) < 0).unsqueeze(2), 0)


def _codes(
    weight: QuantizedWeight, tile: Tile, rows: Tensor | None, columns: Columns, masked: bool
) -> TileCodes:
    codes, kept = weight._tile_of_codes(tile, rows), None
    _clear_absent(codes, tile, rows)
    if masked:  # bf16 cannot decode a scale of zero, so the group's codes become zeros
        scales = tile.of(weight.scales.detach().view(torch.uint8), rows)
        kept = (_in_packed_order(scales, tile, columns) != 0).to(torch.uint8) * 0xF
    return TileCodes(codes, kept)


def _recoded_scales(
    weight: QuantizedWeight,
    tile: Tile,
    rows: Tensor | None,
    factor: Tensor,
    columns: Columns,
    packing: Packing,
) -> TileScales:
    def per_group(values: Tensor) -> Tensor:
        return values if packing.row_bytes else _in_packed_order(values, tile, columns)

    stored = weight.scales.detach()
    stored = tile.of(stored.view(torch.uint8) if packing.code == "nvfp4" else stored, rows)
    factor, scales, zeros = factor[tile.experts].unsqueeze(2), None, None
    if packing.code in MX_CODES:
        top, above_factor = _MX_LARGEST[packing.code]
        largest = factor.double().frexp().exponent + 126 + above_factor
        scales = (per_group(stored).int() - largest + top).clamp_(min=0).to(torch.uint8)
    elif packing.code == "nvfp4":  # the top of the fp16 that is 2^7 times the scale, unsigned
        values = per_group(stored).view(weight.scales.dtype)
        scales = ((values.half() * 2**7).view(torch.int16) >> 7).to(torch.uint8)
    elif packing.group:
        scales = (per_group(stored).float() / factor).half()
    if packing.zeros:
        center = 2 ** (packing.bits - 1)
        if weight.zeros is None:
            zeros = per_group(torch.full_like(stored, center))
        else:
            zeros = per_group(tile.of(weight.zeros.detach(), rows))
        zeros = zeros.to(torch.uint8) if packing.zeros == "int" else (center - zeros.float()).half()
    _clear_absent(scales, tile, rows)
    _clear_absent(zeros, tile, rows)
    return TileScales(scales, zeros)


def select_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    """Gather each expert's channels by `rows`, [experts, channels]. An index of -1 gives zeros."""
    if rows is None:
        return values
    experts = torch.arange(len(rows), device=rows.device).unsqueeze(1)
    absent = (rows < 0).reshape(*rows.shape, *[1] * (values.dim() - 2))
    return values[experts, rows].masked_fill_(absent, 0)
