"""QuantizedWeight's importers. Each takes tensors as a checkpoint stores them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int, ceil_div
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant.minifloats import E4M3, E8M0

_WORDS = (torch.int32,)
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}
_FP8_BLOCK = 128


class Importers:
    """Every tensor may have a leading expert dimension. A group size of None is inferred."""

    if TYPE_CHECKING:

        def __init__(self, format: str, codes: Tensor, *parts: Any, **options: Any) -> None: ...

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        bits: int = 4,
        group_size: int | None = None,
        sym: bool | None = None,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """qweight [K * bits / 32, N], scales [G, N], qzeros [G, N * bits / 32], g_idx [K].

        With `sym=True` the stored zero points are ignored.
        """
        bits = _bits(bits, 4, 8)
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise ArgumentError(
                f"checkpoint_format is {checkpoint_format!r}; it must be 'gptq' or 'gptq_v2'"
            )
        if sym is not None and not isinstance(sym, bool):
            raise ArgumentTypeError(f"sym is {sym!r}; it must be True, False or None")
        if sym is False and qzeros is None:
            raise ArgumentError("qzeros is None; with sym=False it must be a tensor")
        qzeros = None if sym else qzeros
        check.one_device(qweight=qweight, scales=scales, qzeros=qzeros, g_idx=g_idx)
        qweight = check.matrix("qweight", qweight, _WORDS, f"K / {32 // bits}, N")
        codes = check.unpack(qweight.mT, bits)
        scales = check.matrix("scales", scales, check.FLOATS, "groups, N")
        g_idx = _g_idx("g_idx", g_idx, codes, scales.shape[-2])
        size, groups = _grouping("scales", codes, scales.shape[-2], group_size, g_idx)
        *experts, rows, _ = codes.shape
        check.shape("scales", scales, (*experts, groups, rows), "[..., groups, N]")
        zeros = None
        if qzeros is not None:
            qzeros = _qzeros(qzeros, scales, bits)
            if checkpoint_format == "gptq":
                # The writer took one from every field by subtracting from the whole word, so a
                # zero point of 0 borrowed from its neighbour. The carry gives that back.
                qzeros = qzeros + _ONE_IN_EVERY_FIELD[bits]
            zeros = _unless_centred(check.unpack(qzeros, bits)[..., :rows].mT, bits)
        return cls(f"int{bits}", codes, scales.mT.contiguous(), zeros, size, g_idx=g_idx)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        *,
        bits: int = 4,
        group_size: int | None = None,
    ) -> Self:
        """The "gemm" version: qweight [K, N / 8], scales [G, N], qzeros [G, N / 8]."""
        bits = _bits(bits, 4)
        check.one_device(qweight=qweight, scales=scales, qzeros=qzeros)
        codes = _unpack_awq(check.matrix("qweight", qweight, _WORDS, "K, N / 8"))
        scales = check.matrix("scales", scales, check.FLOATS, "groups, N")
        *experts, rows, _ = codes.shape
        check.shape("scales", scales, (*experts, scales.shape[-2], rows), "[..., groups, N]")
        size, groups = _grouping("scales", codes, scales.shape[-2], group_size)
        check.shape("scales", scales, (*experts, groups, rows), "[..., groups, N]")
        zeros = _unless_centred(_unpack_awq(_qzeros(qzeros, scales, bits)), bits)
        return cls("int4", codes, scales.mT.contiguous(), zeros, size)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        weight_shape: Any = None,
        bits: int = 4,
        *,
        group_size: int | None = None,
    ) -> Self:
        """The "pack-quantized" format: weight_packed [N, K * bits / 32], weight_scale [N, G]."""
        bits = _bits(bits, 4, 8)
        check.one_device(
            weight_packed=weight_packed,
            weight_scale=weight_scale,
            weight_zero_point=weight_zero_point,
            weight_g_idx=weight_g_idx,
        )
        packed = check.matrix("weight_packed", weight_packed, _WORDS, f"N, K / {32 // bits}")
        codes = check.unpack(packed, bits)
        if weight_shape is not None:
            codes = codes[..., : _true_columns(weight_shape, packed, bits)]
        scales = _per_row(check.tensor("weight_scale", weight_scale, check.FLOATS), codes)
        scales = check.matrix("weight_scale", scales, check.FLOATS, "N, groups")
        g_idx = _g_idx("weight_g_idx", weight_g_idx, codes, scales.shape[-1])
        size, groups = _grouping("weight_scale", codes, scales.shape[-1], group_size, g_idx)
        check.shape("weight_scale", scales, (*codes.shape[:-1], groups), "[..., N, groups]")
        zeros = None
        if weight_zero_point is not None:
            zeros = _unless_centred(_signed_zeros(weight_zero_point, scales, bits), bits)
        return cls(f"int{bits}", codes, scales, zeros, size, g_idx=g_idx)

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> Self:
        """blocks [N, K / 32, 16] or [N, K / 2]; e8m0 scales [N, K / 32]."""
        check.one_device(blocks=blocks, scales=scales)
        scales = check.matrix("scales", scales, (torch.uint8, E8M0), "N, K / 32")
        blocks = check.tensor("blocks", blocks, _FP4_PAIRS).view(torch.uint8)
        if blocks.ndim > scales.ndim:
            check.shape("blocks", blocks, (*scales.shape, 16), "[..., N, K / 32, 16]")
            blocks = blocks.flatten(-2)
        return cls("mxfp4", _unpack_fp4("blocks", blocks, "scales", scales, 32), scales)

    @classmethod
    def from_nvfp4(cls, packed: Tensor, block_scales: Tensor, global_scale: Tensor | float) -> Self:
        """packed [N, K / 2]; e4m3 block_scales [N, K / 16]; a global_scale that multiplies.

        ModelOpt's `weight_scale_2` is that; compressed-tensors stores its reciprocal.
        """
        if global_scale is None:
            raise ArgumentTypeError("global_scale is None; it must be a float or a tensor")
        check.one_device(packed=packed, block_scales=block_scales, global_scale=global_scale)
        scales = check.tensor("block_scales", block_scales, (E4M3, torch.uint8))
        codes = _unpack_fp4("packed", packed, "block_scales", scales, 16)
        return cls("nvfp4", codes, scales, global_scale=global_scale)

    @classmethod
    def from_fp8(
        cls, weight: Tensor, scale: Tensor | float, *, group_size: int | None = None
    ) -> Self:
        """e4m3 weight [N, K], with a scale per tensor, channel, group or 128 x 128 block."""
        check.one_device(weight=weight, scale=scale)
        weight = check.matrix("weight", weight, (E4M3, torch.uint8), "N, K")
        if isinstance(scale, int | float) and not isinstance(scale, bool):
            scale = torch.tensor(scale, dtype=torch.float32, device=weight.device)
        scale = check.tensor("scale", scale, (*check.FLOATS, E8M0))
        scales = _per_row(scale.float() if scale.dtype == E8M0 else scale, weight)
        *experts, rows, columns = weight.shape
        blocks = (*experts, ceil_div(rows, _FP8_BLOCK), ceil_div(columns, _FP8_BLOCK))
        if scales.shape == blocks and group_size in (None, _FP8_BLOCK):
            scales = scales.repeat_interleave(_FP8_BLOCK, dim=-2)[..., :rows, :]
            return cls("fp8", weight, scales, None, _FP8_BLOCK)
        if scales.shape[:-1] != weight.shape[:-1]:
            raise ArgumentError(
                f"scale has shape {list(scale.shape)}; it must be one value for each matrix, "
                f"{[*experts, rows]}, that with a last side of groups, or {list(blocks)} for blocks"
            )
        size, groups = _grouping("scale", weight, scales.shape[-1], group_size)
        check.shape("scale", scales, (*experts, rows, groups), "[..., N, groups]")
        return cls("fp8", weight, scales, None, size)


def _bits(value: Any, *allowed: int) -> int:
    bits = as_int("bits", value)
    if bits not in allowed:
        raise ArgumentError(f"bits is {bits}; it must be {' or '.join(map(str, allowed))}")
    return bits


def _grouping(
    name: str, codes: Tensor, stored_groups: int, group_size: Any, g_idx: Tensor | None = None
) -> tuple[int | None, int]:
    """The group size, and how many groups the scales must have."""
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


def _g_idx(name: str, value: Any, codes: Tensor, groups: int) -> Tensor | None:
    if value is None:
        return None
    g_idx = check.tensor(name, value, check.INTEGERS)
    if (g_idx.long() == -1).all():  # empty, or the filling of one that was never set
        return None
    if g_idx.shape != codes.shape[-1:]:
        check.shape(name, g_idx, (*codes.shape[:-2], codes.shape[-1]), "[..., K]")
    check.in_range(name, g_idx, groups)
    return g_idx


def _qzeros(value: Any, scales: Tensor, bits: int) -> Tensor:
    qzeros = check.tensor("qzeros", value, _WORDS)
    expected = (*scales.shape[:-1], ceil_div(scales.shape[-1] * bits, 32))
    check.shape("qzeros", qzeros, expected, f"[..., groups, N / {32 // bits}]")
    return qzeros


def _unless_centred(zeros: Tensor, bits: int) -> Tensor | None:
    return None if (zeros == 2 ** (bits - 1)).all() else zeros.contiguous()


def _unpack_awq(words: Tensor) -> Tensor:
    """[..., X, N / 8] to [..., N, X]. A word holds its four even rows, then its four odd ones."""
    fields = check.unpack(words, 4).view(*words.shape, 2, 4)  # [..., X, word, parity, pair]
    return fields.movedim(-4, -1).transpose(-3, -2).flatten(-4, -2).contiguous()


def _unpack_fp4(name: str, value: Any, scales_name: str, scales: Tensor, size: int) -> Tensor:
    pairs = check.matrix(name, value, _FP4_PAIRS, "N, K / 2").view(torch.uint8)
    expected = (*pairs.shape[:-1], ceil_div(2 * pairs.shape[-1], size))
    check.shape(scales_name, scales, expected, f"[..., N, K / {size}]")
    return check.unpack(pairs, 4)


def _per_row(values: Tensor, codes: Tensor) -> Tensor:
    """Values per tensor, per expert or per channel as [..., N, 1]. Others come back as they are."""
    experts, rows = codes.shape[:-2], codes.shape[:-1]
    if values.shape == rows:
        return values.unsqueeze(-1)
    if values.numel() == 1 or (values.shape[:1] == experts and values.numel() == experts[0]):
        return values.reshape(*[-1] * len(experts), 1, 1).expand(*rows, 1).contiguous()
    return values


def _true_columns(weight_shape: Any, packed: Tensor, bits: int) -> int:
    """K before it was padded to whole words. Stacked experts may each bring their own shape."""
    if isinstance(weight_shape, Tensor):
        stored = check.tensor("weight_shape", weight_shape, check.INTEGERS)
        alike = stored.ndim == 2 and len(stored) and (stored == stored[0]).all()
        weight_shape = (stored[0] if alike else stored).tolist()
    if not isinstance(weight_shape, list | tuple) or len(weight_shape) not in (2, packed.ndim):
        raise ArgumentError(f"weight_shape is {weight_shape!r}; it must be [..., N, K]")
    *leading, columns = (as_int("a side of weight_shape", side, 1) for side in weight_shape)
    expected = (*packed.shape[: -len(weight_shape)], *leading, ceil_div(columns * bits, 32))
    check.shape("weight_packed", packed, expected, f"weight_shape with {32 // bits} to a word")
    return columns


def _signed_zeros(value: Any, scales: Tensor, bits: int) -> Tensor:
    """compressed-tensors' zero points: signed int8, or packed along N with the centre added."""
    name, centre = "weight_zero_point", 1 << (bits - 1)
    stored = check.tensor(name, value, (torch.int32, torch.int8))
    *experts, rows, groups = scales.shape
    if stored.dtype == torch.int32:
        expected = (*experts, ceil_div(rows * bits, 32), groups)
        check.shape(name, stored, expected, f"[..., N / {32 // bits}, groups]")
        return check.unpack(stored.mT, bits).mT[..., :rows, :]
    signed = _per_row(stored, scales) if groups == 1 else stored
    check.shape(name, signed, scales.shape, "[..., N, groups]")
    check.in_range(name, signed, centre, start=-centre)
    return (signed.short() + centre).to(torch.uint8)
