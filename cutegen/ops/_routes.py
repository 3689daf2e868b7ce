"""Checks on an MoE layer's routing, biases and activation."""

from typing import Any

from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.core import steps
from cutegen.emitters import activations
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.ops import _checks as check
from cutegen.ops._checks import FLOATS, INDICES

SCHEMA = (
    "Tensor? up_bias, Tensor? down_bias, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, "
    "str activation, bool router_weight_on_input"
)
FIXED = ("up_bias", "down_bias", "expert_map")


def check_layer(call: Any, experts: int, up_n: int, gated: bool) -> None:
    """Check the arguments of SCHEMA, given the gate/up GEMM's `up_n` channels."""
    x, ids = call.x, call.topk_ids
    check_bias("up_bias", call.up_bias, (experts, up_n))
    check_bias("down_bias", call.down_bias, (experts, x.shape[1]))
    check_ids(ids, call.expert_map, experts)
    check.shape("topk_ids", ids, (x.shape[0], ids.shape[1]), "[tokens, top_k]")
    check.dtype("topk_weights", call.topk_weights.dtype, FLOATS)
    check.shape("topk_weights", call.topk_weights, ids.shape, "[tokens, top_k]")
    check_gate(call.activation, gated)


def check_gate(activation: str, gated: bool) -> None:
    if steps.is_text(activation):
        needs_gate, given = steps.parse(activation).inputs == 2, "a function of (gate, up)"
    else:
        check_activation(activation)
        needs_gate, given = not activations.exists(activation, False), repr(activation)
    if needs_gate and not gated:
        raise ArgumentError(f"activation is {given}, but the experts were packed without a gate")


def check_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is not None:
        check.dtype(name, bias.dtype, FLOATS)
        check.shape(name, bias, shape, "[N]" if len(shape) == 1 else "[E, N]")


def check_activation(activation: str) -> None:
    if not activations.is_known(activation):
        raise ArgumentError(f"activation is {activation!r}; it must be {activations.KNOWN}")


def check_ids(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> None:
    check.matrix("topk_ids", topk_ids, INDICES, "[tokens, top_k]")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ArgumentError(f"num_experts is {experts}; it must be from 1 to {MAX_EXPERTS}")
    check_map(expert_map)


def check_map(expert_map: Tensor | None) -> None:
    if expert_map is not None:
        check.dtype("expert_map", expert_map.dtype, INDICES)
        check.shape("expert_map", expert_map, (max(expert_map.numel(), 1),), "[global experts]")
