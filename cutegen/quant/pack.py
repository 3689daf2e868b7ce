"""Packing a quantized weight into the format that the Marlin kernels read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import BLOCK, PAIRS, SUB_TILE_CHANNELS, Header, Packing
from cutegen.quant.columns import Columns, plan_act_order_steps
from cutegen.quant.packed import PackedWeight, Parts
from cutegen.quant.weight import QuantizedWeight, check_type, stacked

_CODES_AT_ONCE = 1 << 28  # bounds the memory that packing takes beside its result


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


class _Rows(NamedTuple):
    """A chunk of experts with their columns in packed order. Each is [experts, channels, ...]."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None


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
    zeros = [matrix.zeros for matrix in matrices if matrix.zeros is not None]
    kind = "float" if any(z.is_floating_point() for z in zeros) else "int" if zeros else None
    packing, experts = Packing(first.format, columns.group, kind), first.shape[0]
    size = (
        experts,
        ceil_div(n, SUB_TILE_CHANNELS),
        columns.source.shape[1] // BLOCK,
        packing.block_bytes,
    )
    blocks = torch.empty(size, dtype=torch.uint8, device=first.device)
    factors = [_common_factor(matrix, packing) for matrix in matrices]
    table = None
    if packing.row_bytes:
        table = blocks.new_empty(*size[:2], first.scales.shape[-1], packing.row_bytes)

    step = max(_CODES_AT_ONCE // (n * columns.source.shape[1]), 1)
    for chunk in (slice(start, start + step) for start in range(0, experts, step)):
        parts = [
            _recoded(h, chunk, f[chunk], columns, packing)
            for h, f in zip(matrices, factors, strict=True)
        ]
        chosen = None if rows is None else rows[chunk]
        joined: Iterator[Any] = (
            None if each[0] is None else interleaved([select_rows(t, chosen) for t in each])
            for each in zip(*parts, strict=True)
        )
        _assemble(blocks[chunk], None if table is None else table[chunk], _Rows(*joined), packing)

    if packing.group:
        channel_scale = torch.stack([factors[0], factors[-1]], -1)
    else:
        scales = interleaved([select_rows(factor, rows) for factor in factors])
        channel_scale = _pad_rows(scales, round_up(n, 8)).unflatten(1, (-1, 2)).clone()
    order, visits = _reading_order(columns, packing, reads_packed_order)
    header = Header(packing, n, k, 0 if reads_packed_order else columns.k_offset or 0)
    return PackedWeight(
        Parts(str(header), blocks, channel_scale, order, table, visits), shape=shape
    )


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
    scales = weight.scales.detach().flatten(1)
    if packing.code == "mxfp4":
        exponent = scales.amax(1, keepdim=True).int() - 127
    else:  # the largest scale becomes 64 to 128, and 448 times that is still an fp16
        exponent = (scales.abs().amax(1, keepdim=True).float().frexp().exponent - 7).clamp_(
            min=-126
        )
    return (2.0 ** exponent.double()).float()


def _recoded(
    weight: QuantizedWeight, chunk: slice, factor: Tensor, columns: Columns, packing: Packing
) -> _Rows:
    def take(values: Tensor, index: Tensor) -> Tensor:
        index = index[chunk].clamp(min=0).unsqueeze(1).expand(-1, weight.shape[1], -1)
        return values.detach()[chunk].gather(2, index)

    def per_group(values: Tensor) -> Tensor:
        return values.detach()[chunk] if packing.row_bytes else take(values, columns.source_group)

    # Padded columns repeat a real one, and are only ever multiplied by zeros.
    codes, scales, zeros = take(weight.codes, columns.source), None, None
    if packing.code == "mxfp4":  # bf16's exponent, with the largest scale at 2^126
        stored = per_group(weight.scales).int()
        largest = weight.scales[chunk].flatten(1).amax(1).int()[:, None, None]
        scales = (stored - largest + 253).clamp_(min=0).to(torch.uint8)
    elif packing.code == "nvfp4":  # the top of the fp16 that is 2^7 times the scale, unsigned
        stored = per_group(weight.scales.view(torch.uint8)).view(weight.scales.dtype)
        scales = ((stored.half() * 2**7).view(torch.int16) >> 7).to(torch.uint8)
        kept = take(weight.scales.view(torch.uint8), columns.source_group) != 0
        codes.unflatten(2, (-1, packing.group)).mul_(kept.unsqueeze(3))  # bf16 cannot decode a zero
    elif packing.group:
        scales = (per_group(weight.scales).float() / factor.unsqueeze(2)).half()
    if packing.zeros:
        center = 2 ** (packing.bits - 1)
        points = torch.full_like(weight.scales, center) if weight.zeros is None else weight.zeros
        zeros = per_group(points)
        zeros = zeros.to(torch.uint8) if packing.zeros == "int" else (center - zeros.float()).half()
    return _Rows(codes, scales, zeros)


def select_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    """Gather each expert's channels by `rows`, [experts, channels]. An index of -1 gives zeros."""
    if rows is None:
        return values
    experts = torch.arange(len(rows), device=rows.device).unsqueeze(1)
    absent = (rows < 0).reshape(*rows.shape, *[1] * (values.dim() - 2))
    return values[experts, rows].masked_fill_(absent, 0)


def interleaved(matrices: Sequence[Tensor]) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.stack(list(matrices), 2).flatten(1, 2)


def _pad_rows(values: Tensor, count: int) -> Tensor:
    missing = values.new_zeros(len(values), count - values.shape[1], *values.shape[2:])
    return torch.cat([values, missing], 1) if missing.numel() else values


def _assemble(blocks: Tensor, table: Tensor | None, rows: _Rows, packing: Packing) -> None:
    experts, subtiles, k_blocks, _ = blocks.shape
    records = k_blocks if table is None else table.shape[2]

    def as_bytes(values: Tensor, nibbles: bool) -> Tensor:
        flat = values.reshape(experts, subtiles, values.shape[1], -1).contiguous().view(torch.uint8)
        return flat[..., 1::2] << 4 | flat[..., ::2] if nibbles else flat

    def by_pair(values: Tensor) -> Tensor:
        padded = _pad_rows(values, subtiles * SUB_TILE_CHANNELS)
        return padded.reshape(experts * subtiles, PAIRS, 2, records, -1).permute(0, 3, 1, 4, 2)

    codes = _pad_rows(rows.codes, subtiles * SUB_TILE_CHANNELS).contiguous()
    layout, row_bytes = packing.code_order, k_blocks * BLOCK
    strides = [stride // BLOCK * row_bytes + stride % BLOCK for stride in layout.stride]
    in_order = codes.as_strided(
        (experts * subtiles, k_blocks, *layout.shape[::-1]),
        (SUB_TILE_CHANNELS * row_bytes, BLOCK, *strides[::-1]),
    )
    pieces = [as_bytes(in_order, packing.bits == 4)]
    if rows.scales is not None:
        pieces.append(as_bytes(by_pair(rows.scales), False))
    if rows.zeros is not None:
        pieces.append(as_bytes(by_pair(rows.zeros), packing.zeros == "int" and packing.bits == 4))
    if table is not None:
        torch.cat(pieces[1:], 3, out=table)
    torch.cat(pieces if table is None else pieces[:1], 3, out=blocks)
