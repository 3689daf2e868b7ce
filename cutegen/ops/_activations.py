"""Reference implementations of the MoE activations, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from cutegen.emitters.activations import clamps_result, limit_of

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def activate(name: str, gate: Tensor | None, up: Tensor) -> Tensor:
    if name == "swigluoai" and gate is not None:
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    if name == "situ" and gate is not None:
        return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)
    if (limit := limit_of(name)) and gate is not None:
        if clamps_result(name):
            return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return _PLAIN[name](up) if gate is None else _PLAIN[name](gate) * up
