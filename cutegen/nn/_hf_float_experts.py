"""Experts that a checkpoint leaves in floats, as transformers' own module holds them."""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen.nn import _stored_experts
from cutegen.nn._accounting import STACKS, LayerTensors
from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._stored import floats

PARAMETERS = *STACKS, "up_proj"


def is_stack(module: Any, part: str) -> bool:
    """Whether a module's parameter is a stack of experts' weights that transformers has marked."""
    return hasattr(module, "is_transposed") and part in PARAMETERS


def check_gate(checkpoint: Checkpoint, name: str, module: Any, is_stored: bool) -> None:
    if module.has_gate != is_stored:
        raise CheckpointError(
            f"{checkpoint._tensors.folder}: {name} is stored {'with' if is_stored else 'without'} "
            "gate projections, unlike the model's experts"
        )


def stored_names(checkpoint: Checkpoint, name: str) -> list[str]:
    """Return the tensors of experts that are stored one by one, which `values` accounts for."""
    tensors = checkpoint._tensors
    if f"{name}.down_proj" in tensors:
        return []
    return [x for x in tensors.starting_with(f"{name}.") if x != name + _stored_experts.ROUTER_BIAS]


def values(checkpoint: Checkpoint, name: str, module: Any, part: str) -> Tensor:
    """Return one of the module's stacks, from a stored stack or from each expert's own tensors."""
    tensors = checkpoint._tensors
    if f"{name}.down_proj" in tensors:
        layer = LayerTensors(tensors, f"{name}.{part}")
        checkpoint._transforms.refuse(layer.name, ["Linear"])
        if not _stored_experts.are_stacked(tensors, name):  # Only the model says how these lie.
            return floats(layer.where, tensors[layer.name])
        stack = floats(layer.where, layer.need("weight"))
    else:
        stored = _stored_experts.numbered(tensors, name)
        check_gate(checkpoint, name, module, is_stored=stored.gate is not None)
        projections = [stored.down] if part == "down_proj" else [stored.gate, stored.up]
        each = [_stacked(checkpoint, name, x, stored.total) for x in projections if x]
        if each[0].shape != each[-1].shape:
            raise CheckpointError(f"{tensors.folder}: {name}'s gate and up weights differ in shape")
        stack = torch.stack(each, 1 if module.is_concatenated else 2).flatten(1, 2)
    return stack.mT if module.is_transposed and stack.ndim == 3 else stack


def _stacked(checkpoint: Checkpoint, name: str, projection: str, count: int) -> Tensor:
    tensors, weights = checkpoint._tensors, []
    for expert in range(count):
        layer = LayerTensors(tensors, _stored_experts.member(tensors, name, expert, projection))
        checkpoint._transforms.refuse(layer.name, ["Linear"])
        weights.append(floats(layer.where, layer.need("weight")))
        layer.refuse_unread()
        if weights[-1].ndim != 2 or weights[-1].shape != weights[0].shape:
            raise CheckpointError(
                f"{layer.where} has shape {list(weights[-1].shape)}; every expert must have the "
                "same [N, K]"
            )
    return torch.stack(weights)
