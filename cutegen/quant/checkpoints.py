"""QuantizedWeight's importers. Each takes tensors as a checkpoint stores them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import ceil_div
from cutegen.quant import checkpoint_decoding as decode
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant.minifloats import E4M3, E8M0

_ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}
_FP8_BLOCK = 128


class Importers:
    """The class methods of QuantizedWeight that read checkpoint formats."""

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
        """Import a GPTQ weight. Every tensor may have a leading expert dimension.

        Args:
            qweight: int32 [K * bits / 32, N].
            scales: [G, N] in fp16, bf16 or fp32, where G is the number of groups.
            qzeros: int32 [G, N * bits / 32], or None for a symmetric weight.
            g_idx: [K], each column's group under act-order (`desc_act`). For a shard of K, pass
                the scales and zero points of all groups.
            bits: 4 or 8.
            group_size: Columns that share a scale, or -1 for per channel. None infers it.
            sym: True ignores `qzeros`, and False requires it.
            checkpoint_format: "gptq" stores each zero point minus one, and "gptq_v2" as it is.

        Returns:
            An "int4" or "int8" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, a value is out of range, or
                the shapes leave the group size ambiguous.

        Examples:
            >>> qweight = torch.randint(2**31, (512 // 8, 64), dtype=torch.int32)
            >>> weight = cutegen.QuantizedWeight.from_gptq(qweight, torch.rand(4, 64).half())
            >>> weight.shape, weight.group_size
            (torch.Size([64, 512]), 128)
        """
        bits = decode.checked_bits(bits, 4, 8)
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
        qweight = check.matrix("qweight", qweight, decode.WORDS, f"K / {32 // bits}, N")
        codes = check.unpack(qweight.mT, bits)
        scales = check.matrix("scales", scales, check.FLOATS, "groups, N")
        g_idx = decode.checked_g_idx("g_idx", g_idx, codes, scales.shape[-2])
        size, groups = decode.grouping("scales", codes, scales.shape[-2], group_size, g_idx)
        *experts, rows, _ = codes.shape
        check.shape("scales", scales, (*experts, groups, rows), "[..., groups, N]")
        zeros = None
        if qzeros is not None:
            qzeros = decode.checked_qzeros(qzeros, scales, bits)
            if checkpoint_format == "gptq":
                # The writer took one from every field by subtracting from the whole word, so a
                # zero point of 0 borrowed from its neighbor. The carry gives that back.
                qzeros = qzeros + _ONE_IN_EVERY_FIELD[bits]
            zeros = decode.unless_centered(check.unpack(qzeros, bits)[..., :rows].mT, bits)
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
        """Import a weight in AWQ's "gemm" format. Every tensor may have a leading expert dimension.

        Args:
            qweight: int32 [K, N / 8].
            scales: [G, N] in fp16, bf16 or fp32, where G is the number of groups.
            qzeros: int32 [G, N / 8].
            bits: Must be 4.
            group_size: Columns that share a scale, or -1 for per channel. None infers it.

        Returns:
            An "int4" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, a scale is not finite, or
                the shapes leave the group size ambiguous.

        Examples:
            >>> qweight = torch.randint(2**31, (512, 64 // 8), dtype=torch.int32)
            >>> qzeros = torch.randint(2**31, (4, 64 // 8), dtype=torch.int32)
            >>> cutegen.QuantizedWeight.from_awq(qweight, torch.rand(4, 64).half(), qzeros).shape
            torch.Size([64, 512])
        """
        bits = decode.checked_bits(bits, 4)
        check.one_device(qweight=qweight, scales=scales, qzeros=qzeros)
        codes = decode.unpack_awq(check.matrix("qweight", qweight, decode.WORDS, "K, N / 8"))
        scales = check.matrix("scales", scales, check.FLOATS, "groups, N")
        *experts, rows, _ = codes.shape
        check.shape("scales", scales, (*experts, scales.shape[-2], rows), "[..., groups, N]")
        size, groups = decode.grouping("scales", codes, scales.shape[-2], group_size)
        check.shape("scales", scales, (*experts, groups, rows), "[..., groups, N]")
        zeros = decode.unless_centered(
            decode.unpack_awq(decode.checked_qzeros(qzeros, scales, bits)), bits
        )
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
        """Import a weight in compressed-tensors' "pack-quantized" format.

        Every tensor may have a leading expert dimension. That package's floating-point
        checkpoints go to `from_fp8`, `from_mxfp8`, `from_mxfp4` and `from_nvfp4`.

        Args:
            weight_packed: int32 [N, K * bits / 32].
            weight_scale: [N, G] in fp16, bf16 or fp32, where G is the number of groups; or one
                value per channel or per tensor.
            weight_zero_point: int32 [N * bits / 32, G] or signed int8 [N, G]. None is symmetric.
            weight_g_idx: [K], each column's group under act-order.
            weight_shape: (N, K), as a tensor or a sequence. It is needed only if K does not fill
                whole int32 words.
            bits: 4 or 8.
            group_size: Columns that share a scale, or -1 for per channel. None infers it.

        Returns:
            An "int4" or "int8" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, a value is out of range, or
                the shapes leave the group size ambiguous.

        Examples:
            >>> packed = torch.randint(2**31, (64, 512 // 8), dtype=torch.int32)
            >>> cutegen.QuantizedWeight.from_compressed_tensors(packed, torch.rand(64, 4)).shape
            torch.Size([64, 512])
        """
        bits = decode.checked_bits(bits, 4, 8)
        check.one_device(
            weight_packed=weight_packed,
            weight_scale=weight_scale,
            weight_zero_point=weight_zero_point,
            weight_g_idx=weight_g_idx,
        )
        packed = check.matrix("weight_packed", weight_packed, decode.WORDS, f"N, K / {32 // bits}")
        codes = check.unpack(packed, bits)
        if weight_shape is not None:
            codes = codes[..., : decode.unpadded_columns(weight_shape, packed, bits)]
        scales = decode.per_channel(check.tensor("weight_scale", weight_scale, check.FLOATS), codes)
        scales = check.matrix("weight_scale", scales, check.FLOATS, "N, groups")
        g_idx = decode.checked_g_idx("weight_g_idx", weight_g_idx, codes, scales.shape[-1])
        size, groups = decode.grouping("weight_scale", codes, scales.shape[-1], group_size, g_idx)
        check.shape("weight_scale", scales, (*codes.shape[:-1], groups), "[..., N, groups]")
        zeros = None
        if weight_zero_point is not None:
            zeros = decode.unless_centered(
                decode.unsigned_zeros(weight_zero_point, scales, bits), bits
            )
        return cls(f"int{bits}", codes, scales, zeros, size, g_idx=g_idx)

    @classmethod
    def from_mxfp8(cls, codes: Tensor, scales: Tensor) -> Self:
        """Import an MXFP8 weight. Both tensors may have a leading expert dimension.

        Args:
            codes: [N, K] in float8_e4m3fn, or its bits as uint8.
            scales: [N, ceil(K / 32)] in float8_e8m0fnu, or its bits as uint8.

        Returns:
            An "mxfp8" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, or a value is NaN.

        Examples:
            >>> codes = torch.randn(64, 128).to(torch.float8_e4m3fn)
            >>> scales = torch.full((64, 4), 127, dtype=torch.uint8)
            >>> cutegen.QuantizedWeight.from_mxfp8(codes, scales).group_size
            32
        """
        return cls("mxfp8", check.matrix("codes", codes, (E4M3, torch.uint8), "N, K"), scales)

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> Self:
        """Import an MXFP4 weight. Both tensors may have a leading expert dimension.

        Args:
            blocks: Pairs of e2m1 codes, the first in the low nibble: [N, K / 32, 16] as in
                gpt-oss, or [N, K / 2]. The dtype is uint8, int8 or float4_e2m1fn_x2.
            scales: [N, K / 32] in float8_e8m0fnu, or its bits as uint8.

        Returns:
            An "mxfp4" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, or a scale is NaN.

        Examples:
            >>> blocks = torch.randint(256, (64, 4, 16), dtype=torch.uint8)
            >>> scales = torch.full((64, 4), 127, dtype=torch.uint8)
            >>> cutegen.QuantizedWeight.from_mxfp4(blocks, scales).shape
            torch.Size([64, 128])
        """
        check.one_device(blocks=blocks, scales=scales)
        scales = check.matrix("scales", scales, (torch.uint8, E8M0), "N, K / 32")
        blocks = check.tensor("blocks", blocks, decode.FP4_PAIRS).view(torch.uint8)
        if blocks.ndim > scales.ndim:
            check.shape("blocks", blocks, (*scales.shape, 16), "[..., N, K / 32, 16]")
            blocks = blocks.flatten(-2)
        return cls("mxfp4", decode.unpack_fp4("blocks", blocks, "scales", scales, 32), scales)

    @classmethod
    def from_nvfp4(cls, packed: Tensor, block_scales: Tensor, global_scale: Tensor | float) -> Self:
        """Import an NVFP4 weight. Every tensor may have a leading expert dimension.

        Args:
            packed: [N, K / 2] pairs of e2m1 codes, in uint8, int8 or float4_e2m1fn_x2.
            block_scales: [N, K / 16] in float8_e4m3fn, or its bits as uint8. They are row-major,
                not swizzled.
            global_scale: The factor that multiplies the whole matrix, which is ModelOpt's
                `weight_scale_2`. For compressed-tensors, pass `1 / weight_global_scale`.

        Returns:
            An "nvfp4" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, a scale is not finite, or a
                block scale is negative.

        Examples:
            >>> packed = torch.randint(256, (64, 64), dtype=torch.uint8)
            >>> block_scales = torch.rand(64, 8).to(torch.float8_e4m3fn)
            >>> cutegen.QuantizedWeight.from_nvfp4(packed, block_scales, 0.01).shape
            torch.Size([64, 128])
        """
        if global_scale is None:
            raise ArgumentTypeError("global_scale is None; it must be a float or a tensor")
        check.one_device(packed=packed, block_scales=block_scales, global_scale=global_scale)
        scales = check.tensor("block_scales", block_scales, (E4M3, torch.uint8))
        codes = decode.unpack_fp4("packed", packed, "block_scales", scales, 16)
        return cls("nvfp4", codes, scales, global_scale=global_scale)

    @classmethod
    def from_fp8(
        cls, weight: Tensor, scale: Tensor | float, *, group_size: int | None = None
    ) -> Self:
        """Import an FP8 weight. Both tensors may have a leading expert dimension.

        Args:
            weight: [N, K] in float8_e4m3fn, or its bits as uint8.
            scale: The factors that multiply it, as `weight_scale` and `weight_scale_inv` both do:
                one value, [N] per channel, [N, G] per group, or [ceil(N / 128), ceil(K / 128)]
                per block. The dtype is fp16, bf16, fp32 or float8_e8m0fnu.
            group_size: Columns that share a scale, or -1 for per channel. None infers it.

        Returns:
            An "fp8" weight of shape [N, K].

        Raises:
            ArgumentError: The tensors' dtypes or shapes do not agree, or a value is not finite.

        Examples:
            >>> codes = torch.randn(256, 512).to(torch.float8_e4m3fn)
            >>> cutegen.QuantizedWeight.from_fp8(codes, torch.rand(2, 4)).group_size
            128
        """
        check.one_device(weight=weight, scale=scale)
        weight = check.matrix("weight", weight, (E4M3, torch.uint8), "N, K")
        if isinstance(scale, int | float) and not isinstance(scale, bool):
            scale = torch.tensor(scale, dtype=torch.float32, device=weight.device)
        scale = check.tensor("scale", scale, (*check.FLOATS, E8M0))
        scales = decode.per_channel(scale.float() if scale.dtype == E8M0 else scale, weight)
        *experts, rows, columns = weight.shape
        blocks = (*experts, ceil_div(rows, _FP8_BLOCK), ceil_div(columns, _FP8_BLOCK))
        if scales.shape == blocks and group_size in (None, _FP8_BLOCK):
            scales = scales.repeat_interleave(_FP8_BLOCK, dim=-2)[..., :rows, :]
            return cls("fp8", weight, scales, None, _FP8_BLOCK)
        if scales.shape[:-1] != weight.shape[:-1]:
            raise ArgumentError(
                f"scale has shape {list(scale.shape)}; it must be one value for each matrix, "
                f"{[*experts, rows]} per channel, [..., N, groups] per group, or {list(blocks)} "
                "per 128 x 128 block"
            )
        size, groups = decode.grouping("scale", weight, scales.shape[-1], group_size)
        check.shape("scale", scales, (*experts, rows, groups), "[..., N, groups]")
        return cls("fp8", weight, scales, None, size)
