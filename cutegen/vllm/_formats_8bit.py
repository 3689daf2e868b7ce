"""The formats with FP8 or int8 weights, most of which run as W8A8."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutegen import QuantizedWeight
from cutegen.vllm._format import INPUT_SCALE, Format, Tensors, require_no_block_scaled_mma
from cutegen.vllm._report import Declined

E4M3 = torch.float8_e4m3fn
_INT8_CENTER = 128


def channel_scales(layer: Any, tensors: Tensors) -> Tensor:
    """Return fp32 [..., N, 1]. With scales per tensor, each fused projection keeps its own."""
    *experts, channels, _ = tensors["weight"].shape
    scales = tensors["weight_scale"].float().reshape(*experts, -1, 1)
    if (count := scales.shape[-2]) == channels:
        return scales
    widths = [channels // count] * count if experts else layer.logical_widths
    return scales.repeat_interleave(torch.tensor(widths, device=scales.device), -2)


def _per_channel(layer: Any, tensors: Tensors) -> QuantizedWeight:
    codes, scales = tensors["weight"], channel_scales(layer, tensors)
    if codes.dtype == torch.int8:
        return QuantizedWeight("int8", codes.view(torch.uint8) ^ _INT8_CENTER, scales, None, None)
    return QuantizedWeight("fp8", codes, scales, None, None)


def scaled(layer: Any, dtype: torch.dtype, static: bool) -> Format:
    """W8A8 with scales per tensor or per channel. A dynamic scale is always each token's own."""
    label = "int8, W8A8" if dtype == torch.int8 else "FP8, W8A8"
    return Format(
        f"{label} with static scales" if static else label,
        lambda tensors: _per_channel(layer, tensors),
        ("weight", "weight_scale", *([INPUT_SCALE] if static else [])),
        gemm="scaled",
        activation_dtype=dtype,
    )


def blocks(block: Any, scale: str, power_of_two: bool = False) -> Format:
    if list(block) != [128, 128]:
        raise Declined(f"its FP8 blocks are {block[0]} x {block[1]}, and cutegen's 128 x 128")

    def read(tensors: Tensors) -> QuantizedWeight:
        codes = tensors["weight"]
        scales = tensors[scale].flatten(codes.ndim - 1)  # ModelOpt's are [N / 128, 1, K / 128, 1]
        return QuantizedWeight.from_fp8(codes, scales, group_size=128)

    return Format(
        "FP8 blocks, W8A8",
        read,
        ("weight", scale),
        gemm="blockwise",
        power_of_two=power_of_two,
        activation_dtype=E4M3,
    )


def weight_only(layer: Any, has_blocks: bool = False) -> Format:
    def read(tensors: Tensors) -> QuantizedWeight:
        if has_blocks:
            return QuantizedWeight.from_fp8(tensors["weight"], tensors["weight_scale"])
        return _per_channel(layer, tensors)

    return Format("FP8, W8A16", read, ("weight", "weight_scale"), unused=(INPUT_SCALE,))


def fp8(method: Any, layer: Any) -> Format:
    if method.weight_block_size is None:
        return scaled(layer, E4M3, static=method.quant_config.activation_scheme == "static")
    # vLLM divides the experts' blocks further when a shard's edge falls inside one.
    block = getattr(method, "scale_block_size", method.weight_block_size)
    return blocks(block, "weight_scale_inv", method.quant_config.scale_fmt == "ue8m0")


def fbgemm(method: Any, layer: Any) -> Format:
    """The parameter `input_scale_ub` only repeats the config's value."""
    limit = float(method.quant_config.input_scale_ub)
    return replace(scaled(layer, E4M3, False), amax_limit=limit, unused=("input_scale_ub",))


def modelopt_experts(method: Any, layer: Any) -> Format:
    return scaled(layer, E4M3, static=True)


def compressed_fp8(method: Any, layer: Any) -> Format:
    if method.weight_block_size is not None:
        return blocks(method.weight_block_size, "weight_scale")
    is_linear = hasattr(method, "is_static_input_scheme")
    static = method.is_static_input_scheme if is_linear else method.static_input_scales
    return scaled(layer, E4M3, bool(static))


def compressed_fp8_weight_only(method: Any, layer: Any) -> Format:
    if method.weight_block_size not in (None, [128, 128]):
        raise Declined(f"its FP8 blocks are {method.weight_block_size}, and cutegen's 128 x 128")
    return weight_only(layer, has_blocks=method.weight_block_size is not None)


def compressed_int8(method: Any, layer: Any) -> Format:
    _require_symmetric(method.input_symmetric)
    return scaled(layer, torch.int8, method.is_static_input_scheme)


def int8_experts(method: Any, layer: Any) -> Format:
    _require_symmetric(method.input_quant.symmetric)
    return scaled(layer, torch.int8, method.static_input_scales)


def _require_symmetric(symmetric: bool) -> None:
    if not symmetric:
        raise Declined("its int8 activations have zero points, which cutegen lacks")


def mxfp8(method: Any, layer: Any) -> Format:
    require_no_block_scaled_mma()
    return Format(
        "MXFP8, W8A16",
        lambda tensors: QuantizedWeight.from_mxfp8(tensors["weight"], tensors["weight_scale"]),
        ("weight", "weight_scale"),
    )
