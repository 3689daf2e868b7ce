"""Packing an MoE layer's experts for `fused_moe`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.quant import blockwise
from cutegen.quant.blocks import interleaved
from cutegen.quant.columns import Columns
from cutegen.quant.pack import pack, select_rows
from cutegen.quant.packed import PackedExperts, PackedWeight
from cutegen.quant.staging import release
from cutegen.quant.weight import QuantizedWeight, check_type


def pack_experts(
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation_dtype: torch.dtype | None = None,
) -> PackedExperts:
    """Pack an MoE layer's experts for `fused_moe`, on the device that holds them.

    E is the number of local experts, at most 1,024. H is the hidden size and I the intermediate
    size, which may be any; they are padded inside the result.

    Args:
        gate: [E, I, H], or None for an activation without a gate.
        up: [E, I, H], with the gate's format and groups.
        down: [E, H, I], in any format.
        gate_bias: [E, I], in any floating-point dtype.
        up_bias: [E, I].
        down_bias: [E, H].
        activation_dtype: None packs for the Marlin kernels. `torch.float8_e4m3fn` packs for the
            W8A8 grouped GEMM, which takes FP8 weights with one scale per matrix or per 128 x 128
            block, and H a multiple of 16.

    Returns:
        The packed experts. They share no memory with the arguments.

    Raises:
        ArgumentError: The shapes or devices do not agree, `gate` and `up` differ in format or
            groups, or the weights do not suit `activation_dtype`.

    Examples:
        >>> gate, up = (cutegen.quantize_weight(torch.randn(4, 128, 256), "int4") for _ in range(2))
        >>> down = cutegen.quantize_weight(torch.randn(4, 256, 128), "int4")
        >>> experts = cutegen.pack_experts(gate, up, down)
    """
    _check_layer(gate, up, down, {"gate": gate_bias, "up": up_bias, "down": down_bias})
    gate_up = {"up": up} if gate is None else {"gate": gate, "up": up}
    zero_bias = torch.zeros(up.shape[:2], device=up.device)
    biases = [zero_bias if b is None else b.detach().float() for b in (gate_bias, up_bias)]
    biases = biases[-len(gate_up) :]
    packed_up: PackedWeight | blockwise.BlockwiseWeight
    packed_down: PackedWeight | blockwise.BlockwiseWeight
    if activation_dtype is None:
        packed_up, packed_down, rows = _pack_layer(list(gate_up.values()), down)
        gate_up_bias = interleaved([select_rows(bias, rows) for bias in biases])
    elif activation_dtype == torch.float8_e4m3fn:
        packed_up, packed_down = blockwise.pack_layer(gate_up, down)
        gate_up_bias = blockwise.in_blocks(biases, down.group_offset)
    else:
        raise ArgumentError(
            f"activation_dtype is {activation_dtype}; it must be float8_e4m3fn or None. 4-bit "
            "weights are packed as usual, and fused_moe takes their activation_dtype"
        )
    if down_bias is not None:
        down_bias = down_bias.detach().to(torch.float32, copy=True).contiguous()
    biased = gate_bias is not None or up_bias is not None
    return PackedExperts(packed_up, packed_down, gate_up_bias if biased else None, down_bias)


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


def _check_layer(
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    biases: dict[str, Tensor | None],
) -> None:
    check_type("up", up)
    experts, intermediate, hidden = (1, *up.shape)[-3:]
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
        check_type(name, weight)
        _check_shape(name, weight, shapes[name], up.device)
        if (bias := biases[name]) is not None:
            if not isinstance(bias, Tensor) or not bias.is_floating_point():
                raise ArgumentTypeError(f"{name}_bias must be a tensor of floats")
            _check_shape(f"{name}_bias", bias, shapes[name][:2], up.device)
    if gate is not None:
        kinds = [(w.format, w.group_size, w.group_offset, w.scales.shape) for w in (gate, up)]
        if kinds[0] != kinds[1] or not torch.equal(gate.groups(), up.groups()):
            raise ArgumentError(f"gate is {gate} and up is {up}; they must share format and groups")
