"""Reference implementations of the MoE activations, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "relu2": lambda x: x.relu().square(),
}


def activate(name: str, gate: Tensor | None, up: Tensor) -> Tensor:
    if name == "swigluoai" and gate is not None:
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return _PLAIN[name](up) if gate is None else _PLAIN[name](gate) * up
