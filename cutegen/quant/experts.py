"""cutegen.pack_experts. It runs wherever the weights are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.quant import blockwise
from cutegen.quant.columns import Columns
from cutegen.quant.pack import interleaved, pack, select_rows
from cutegen.quant.packed import PackedExperts, PackedWeight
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
    """Lay a layer's experts out for `fused_moe`.

    Args:
        gate: [E, inner, hidden], or None for an activation without a gate.
        up: [E, inner, hidden], in the gate's format and groups.
        down: [E, hidden, inner], in any format.
        gate_bias, up_bias: [E, inner].
        down_bias: [E, hidden].
        activation_dtype: float8_e4m3fn, for FP8 weights with one scale for each block of 128 x 128.
            The layer then quantises its activations likewise, and multiplies in FP8.
    """
    _check_layer(gate, up, down, {"gate": gate_bias, "up": up_bias, "down": down_bias})
    halves = {"up": up} if gate is None else {"gate": gate, "up": up}
    nothing = torch.zeros(up.shape[:2], device=up.device)
    biases = [nothing if b is None else b.detach().float() for b in (gate_bias, up_bias)]
    biases = biases[-len(halves) :]
    first: PackedWeight | blockwise.BlockwiseWeight
    second: PackedWeight | blockwise.BlockwiseWeight
    if activation_dtype is None:
        first, second, rows = _pack_layer(list(halves.values()), down)
        first_bias = interleaved([select_rows(bias, rows) for bias in biases])
    elif activation_dtype == torch.float8_e4m3fn:
        first, second = blockwise.pack_layer(halves, down)
        first_bias = blockwise.in_blocks(biases, down.group_offset)
    else:
        raise ArgumentError(
            f"activation_dtype is {activation_dtype}; it must be float8_e4m3fn or None. 4-bit "
            "weights are packed as usual, and fused_moe takes their activation_dtype"
        )
    if down_bias is not None:
        down_bias = down_bias.detach().to(torch.float32, copy=True).contiguous()
    biased = gate_bias is not None or up_bias is not None
    return PackedExperts(first, second, first_bias if biased else None, down_bias)


def _pack_layer(
    halves: Sequence[QuantizedWeight], down: QuantizedWeight
) -> tuple[PackedWeight, PackedWeight, Tensor]:
    """The first GEMM writes its channels in the order, and with the padding, of down's columns.
    Returns both weights and that order."""
    (experts, hidden, _), inner = down.shape, Columns.of(down)
    rows = inner.source[:, : inner.used]
    shapes = (experts, len(halves) * inner.used, hidden), (experts, hidden, inner.used)
    first = pack(halves, rows, Columns.of(halves[-1]), reads_packed_order=False, shape=shapes[0])
    return first, pack([down], None, inner, reads_packed_order=True, shape=shapes[1]), rows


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
    experts, inner, hidden = (1, *up.shape)[-3:]
    if experts > MAX_EXPERTS:
        raise ArgumentError(f"up has {experts} experts; there may be at most {MAX_EXPERTS}")
    if gate is None and biases["gate"] is not None:
        raise ArgumentError("gate_bias is given, but gate is None")
    shapes = {
        "gate": [experts, inner, hidden],
        "up": [experts, inner, hidden],
        "down": [experts, hidden, inner],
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
