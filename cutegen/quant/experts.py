"""Packing an MoE layer's experts for `fused_moe`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.quant import blockwise, row_major
from cutegen.quant.blocks import interleaved
from cutegen.quant.columns import Columns
from cutegen.quant.pack import pack, select_rows
from cutegen.quant.packed import AnyWeight, PackedExperts, PackedWeight
from cutegen.quant.staging import release
from cutegen.quant.weight import QuantizedWeight, stacked

# A layer's packed gate/up and down weights, and the function that orders biases like the former.
_Layer = tuple[AnyWeight, AnyWeight, Callable[[Sequence[Tensor]], Tensor]]


def pack_experts(
    gate: QuantizedWeight | Tensor | None,
    up: QuantizedWeight | Tensor,
    down: QuantizedWeight | Tensor,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation_dtype: torch.dtype | None = None,
    activation_scales: tuple[float | Tensor, float | Tensor] | Literal["token"] | None = None,
) -> PackedExperts:
    """Pack an MoE layer's experts for `fused_moe`, on the device that holds them.

    The three weights are all quantized, or all plain tensors in bfloat16 or in float16. E is the
    number of local experts, at most 1,024. H is the hidden size and I the intermediate size, which
    may be any; they are padded inside the result. Weights and biases without the dimension E are
    one expert, such as a dense MLP for `fused_mlp`.

    Args:
        gate: [E, I, H], or None for an activation without a gate.
        up: [E, I, H], with the gate's format and groups.
        down: [E, H, I]. For the Marlin kernels it may have another format.
        gate_bias: [E, I], in any floating-point dtype.
        up_bias: [E, I].
        down_bias: [E, H].
        activation_dtype: None keeps 16-bit activations, so quantized weights are packed for the
            Marlin kernels. `torch.float8_e4m3fn` or `torch.int8` packs for W8A8, which takes FP8 or
            symmetric int8 weights with one scale per channel or matrix. FP8 weights may instead
            have one per 128 x 128 block, if H is a multiple of 16.
        activation_scales: How W8A8 scales the inputs of its two GEMMs. "token" gives each token a
            dynamic scale. A pair of floats or one-element tensors gives the static scales of the
            gate/up and the down GEMM. None means a dynamic scale for each 128 columns of a token if
            the weights are FP8 with one scale per block or matrix, and otherwise "token".

    Returns:
        The packed experts. They share no memory with the arguments.

    Raises:
        ArgumentError: The shapes, dtypes or devices do not agree, `gate` and `up` differ in format
            or groups, or the weights do not suit `activation_dtype` or `activation_scales`.

    Examples:
        >>> gate, up = (cutegen.quantize_weight(torch.randn(4, 128, 256), "int4") for _ in range(2))
        >>> down = cutegen.quantize_weight(torch.randn(4, 256, 128), "int4")
        >>> experts = cutegen.pack_experts(gate, up, down)
        >>> plain = torch.randn(4, 128, 128, dtype=torch.bfloat16)
        >>> experts = cutegen.pack_experts(plain, plain, plain)
        >>> codes = cutegen.quantize_weight(plain, "int8", group_size=None)
        >>> experts = cutegen.pack_experts(codes, codes, codes, activation_dtype=torch.int8)
    """
    if len(getattr(up, "shape", ())) == 2:
        gate, up, down = (_as_stack(x, 2) for x in (gate, up, down))
        gate_bias, up_bias, down_bias = (_as_stack(x, 1) for x in (gate_bias, up_bias, down_bias))
    _check_layer(gate, up, down, {"gate": gate_bias, "up": up_bias, "down": down_bias})
    gate_up = {"up": up} if gate is None else {"gate": gate, "up": up}
    zero_bias = torch.zeros(up.shape[:2], dtype=torch.float32, device=up.device)
    biases = [zero_bias if b is None else b.detach().float() for b in (gate_bias, up_bias)]
    if activation_dtype is None:
        packed_up, packed_down, order = _pack_for_16_bits(gate_up, down, activation_scales)
    else:
        packed_up, packed_down, order = _pack_w8a8(
            gate_up, down, activation_dtype, activation_scales
        )
    if down_bias is not None:
        down_bias = down_bias.detach().to(torch.float32, copy=True).contiguous()
    biased = gate_bias is not None or up_bias is not None
    gate_up_bias = order(biases[-len(gate_up) :]) if biased else None
    return PackedExperts(packed_up, packed_down, gate_up_bias, down_bias)


def _as_stack(part: Any, rank: int) -> Any:
    """Add the expert dimension to a weight or bias that has this rank. The checks refuse others."""
    if not isinstance(part, QuantizedWeight | Tensor) or len(part.shape) != rank:
        return part
    return part[None] if isinstance(part, Tensor) else stacked(part)


def _pack_for_16_bits(gate_up: dict[str, Any], down: Any, activation_scales: object) -> _Layer:
    if activation_scales is not None:
        raise ArgumentError(
            f"activation_scales is {activation_scales!r}, but activation_dtype is None; only 8-bit "
            "activations have scales"
        )
    if isinstance(down, Tensor):
        return *row_major.pack_floats(list(gate_up.values()), down), row_major.stacked_rows
    packed_up, packed_down, rows = _pack_layer(list(gate_up.values()), down)
    return packed_up, packed_down, lambda each: interleaved([select_rows(x, rows) for x in each])


def _pack_w8a8(gate_up: dict[str, Any], down: Any, dtype: torch.dtype, scales: object) -> _Layer:
    if not isinstance(dtype, torch.dtype) or dtype not in row_major.FORMATS:
        raise ArgumentError(f"activation_dtype is {dtype}; it must be float8_e4m3fn, int8 or None")
    if isinstance(down, Tensor):
        raise ArgumentError(
            f"activation_dtype is {dtype}, but the weights are {down.dtype}; W8A8 needs weights "
            "from quantize_weight or an importer"
        )
    first, named = list(gate_up.values()), gate_up | {"down": down}
    if dtype == torch.float8_e4m3fn and scales is None:
        by_rows = all(x.format == "fp8" and row_major.has_row_scales(x) for x in named.values())
        if not by_rows or blockwise.suits(first, down):
            order = partial(blockwise.in_blocks, k_offset=down.group_offset)
            return *blockwise.pack_layer(gate_up, down), order
    for name, weight in named.items():
        row_major.check_codes(name, weight, dtype)
    is_dynamic = scales is None or (isinstance(scales, str) and scales == "token")
    static = [None, None] if is_dynamic else row_major.static_scales(scales, down.device)
    return *row_major.pack_codes(first, down, static), row_major.stacked_rows


def _pack_layer(
    gate_up: Sequence[QuantizedWeight], down: QuantizedWeight
) -> tuple[PackedWeight, PackedWeight, Tensor]:
    """Return the packed gate/up and down weights, and the order of the gate/up channels.

    The gate/up GEMM writes its channels in the order, and with the padding, of down's packed
    columns, so the down GEMM never has to reorder its input.
    """
    experts, hidden, _ = down.shape
    up_columns, down_columns = Columns.of(gate_up[-1]), Columns.of(down)
    rows = down_columns.source[:, : down_columns.used]
    up_shape = experts, len(gate_up) * down_columns.used, hidden
    down_shape = experts, hidden, down_columns.used
    packed_up = pack(gate_up, rows, up_columns, reads_packed_order=False, shape=up_shape)
    release(gate_up)
    packed_down = pack([down], None, down_columns, reads_packed_order=True, shape=down_shape)
    return packed_up, packed_down, rows


def _check_shape(
    name: str, given: QuantizedWeight | Tensor, shape: list[int], device: torch.device
) -> None:
    if (list(given.shape), given.device) != (shape, device):
        raise ArgumentError(
            f"{name} has shape {list(given.shape)} on {given.device}; "
            f"it must have {shape} on {device}"
        )


def _check_kind(name: str, weight: object, up: object) -> None:
    """Check that a weight is quantized if `up` is, and otherwise has the same 16-bit dtype."""
    kinds = [x.dtype if isinstance(x, Tensor) else type(x).__name__ for x in (weight, up)]
    if not isinstance(weight, QuantizedWeight) and kinds[0] not in (torch.bfloat16, torch.float16):
        raise ArgumentTypeError(
            f"{name} is of type {kinds[0]}; it must be a QuantizedWeight, or a tensor in bfloat16 "
            "or float16"
        )
    if kinds[0] != kinds[1] and (isinstance(weight, Tensor) or isinstance(up, Tensor)):
        raise ArgumentTypeError(
            f"{name} is of type {kinds[0]} and up is of type {kinds[1]}; the weights must all be "
            "quantized, or all have one 16-bit dtype"
        )


def _check_layer(
    gate: QuantizedWeight | Tensor | None,
    up: QuantizedWeight | Tensor,
    down: QuantizedWeight | Tensor,
    biases: dict[str, Tensor | None],
) -> None:
    _check_kind("up", up, up)
    if len(up.shape) != 3 or 0 in up.shape:
        raise ArgumentError(f"up has shape {list(up.shape)}; it must be [E, I, H], and not empty")
    experts, intermediate, hidden = up.shape
    if experts > MAX_EXPERTS:
        raise ArgumentError(f"up has {experts} experts; there may be at most {MAX_EXPERTS}")
    if gate is None and biases["gate"] is not None:
        raise ArgumentError("gate_bias is given, but gate is None")
    shapes = {
        "gate": [experts, intermediate, hidden],
        "up": [experts, intermediate, hidden],
        "down": [experts, hidden, intermediate],
    }
    for name, weight in (("up", up), ("gate", up if gate is None else gate), ("down", down)):
        _check_kind(name, weight, up)
        _check_shape(name, weight, shapes[name], up.device)
        if (bias := biases[name]) is not None:
            if not isinstance(bias, Tensor) or not bias.is_floating_point():
                kind = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
                raise ArgumentTypeError(
                    f"{name}_bias is of type {kind}; it must be a tensor of floats"
                )
            _check_shape(f"{name}_bias", bias, shapes[name][:2], up.device)
    if isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight):
        kinds = [(w.format, w.group_size, w.group_offset, w.scales.shape) for w in (gate, up)]
        if kinds[0] != kinds[1] or not torch.equal(gate.groups(), up.groups()):
            raise ArgumentError(f"gate is {gate} and up is {up}; they must share format and groups")
