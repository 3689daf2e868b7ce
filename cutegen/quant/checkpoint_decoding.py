"""Decoding the codes, zero points and group sizes that quantization tools store."""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int, ceil_div
from cutegen.quant import checkpoint_tensors as check

WORDS = (torch.int32,)
FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def checked_bits(value: Any, *allowed: int) -> int:
    bits = as_int("bits", value)
    if bits not in allowed:
        raise ArgumentError(f"bits is {bits}; it must be {' or '.join(map(str, allowed))}")
    return bits


def grouping(
    name: str, codes: Tensor, stored_groups: int, group_size: Any, g_idx: Tensor | None = None
) -> tuple[int | None, int]:
    """Return the group size, and the number of groups that the scales must have."""
    columns = codes.shape[-1]
    if group_size is not None:
        size = check.group_size(group_size)
    elif g_idx is not None:
        size = check.nominal_group_size(g_idx)
    else:
        size = check.infer_group_size(name, columns, stored_groups)
    if g_idx is not None and size is not None:
        return size, stored_groups
    return size, ceil_div(columns, size or columns)


def checked_g_idx(name: str, value: Any, codes: Tensor, groups: int) -> Tensor | None:
    if value is None:
        return None
    g_idx = check.tensor(name, value, check.INTEGERS)
    if (g_idx.long() == -1).all():  # Tools store an unset g_idx as empty, or as all -1.
        return None
    if g_idx.shape != codes.shape[-1:]:
        check.shape(name, g_idx, (*codes.shape[:-2], codes.shape[-1]), "[..., K]")
    check.in_range(name, g_idx, groups)
    return g_idx


def checked_qzeros(value: Any, scales: Tensor, bits: int) -> Tensor:
    qzeros = check.tensor("qzeros", value, WORDS)
    expected = (*scales.shape[:-1], ceil_div(scales.shape[-1] * bits, 32))
    check.shape("qzeros", qzeros, expected, f"[..., groups, N / {32 // bits}]")
    return qzeros


def unless_centered(zeros: Tensor, bits: int) -> Tensor | None:
    """Return the zero points, or None if all are the format's midpoint, as when symmetric."""
    return None if (zeros == 2 ** (bits - 1)).all() else zeros.contiguous()


def unpack_awq(words: Tensor) -> Tensor:
    """Unpack [..., X, N / 8] to [..., N, X]. A word has four even channels, then four odd ones."""
    words = words.mT.contiguous()
    codes = words.new_empty((*words.shape[:-1], 4, 2, words.shape[-1]), dtype=torch.uint8)
    for pair in range(4):
        for parity in range(2):
            codes[..., pair, parity, :] = words >> (16 * parity + 4 * pair)
    return codes.bitwise_and_(0xF).flatten(-4, -2)


def unpack_fp4(name: str, value: Any, scales_name: str, scales: Tensor, size: int) -> Tensor:
    pairs = check.matrix(name, value, FP4_PAIRS, "N, K / 2").view(torch.uint8)
    expected = (*pairs.shape[:-1], ceil_div(2 * pairs.shape[-1], size))
    check.shape(scales_name, scales, expected, f"[..., N, K / {size}]")
    return check.unpack(pairs, 4)


def per_channel(values: Tensor, codes: Tensor) -> Tensor:
    """Broadcast per-tensor, per-expert or per-channel values to [..., N, 1]; keep any others."""
    experts, rows = codes.shape[:-2], codes.shape[:-1]
    if values.shape == rows:
        return values.unsqueeze(-1)
    if values.numel() == 1 or (values.shape[:1] == experts and values.numel() == experts[0]):
        return values.reshape(*[-1] * len(experts), 1, 1).expand(*rows, 1).contiguous()
    return values


def unpadded_columns(weight_shape: Any, packed: Tensor, bits: int) -> int:
    """Return K before its padding to whole words. Stacked experts may each store their shape."""
    if isinstance(weight_shape, Tensor):
        stored = check.tensor("weight_shape", weight_shape, check.INTEGERS)
        alike = stored.ndim == 2 and len(stored) and (stored == stored[0]).all()
        weight_shape = (stored[0] if alike else stored).tolist()
    if not isinstance(weight_shape, list | tuple) or len(weight_shape) not in (2, packed.ndim):
        raise ArgumentError(f"weight_shape is {weight_shape!r}; it must be [..., N, K]")
    *leading, columns = (as_int("each dimension of weight_shape", size, 1) for size in weight_shape)
    expected = (*packed.shape[: -len(weight_shape)], *leading, ceil_div(columns * bits, 32))
    check.shape("weight_packed", packed, expected, f"weight_shape with {32 // bits} to a word")
    return columns


def unsigned_zeros(value: Any, scales: Tensor, bits: int) -> Tensor:
    """Decode compressed-tensors' zero points: signed int8, or unsigned and packed along N."""
    name, center = "weight_zero_point", 1 << (bits - 1)
    stored = check.tensor(name, value, (torch.int32, torch.int8))
    *experts, rows, groups = scales.shape
    if stored.dtype == torch.int32:
        expected = (*experts, ceil_div(rows * bits, 32), groups)
        check.shape(name, stored, expected, f"[..., N / {32 // bits}, groups]")
        return check.unpack(stored.mT, bits).mT[..., :rows, :]
    signed = per_channel(stored, scales) if groups == 1 else stored
    check.shape(name, signed, scales.shape, "[..., N, groups]")
    check.in_range(name, signed, center, start=-center)
    return (signed.short() + center).to(torch.uint8)
