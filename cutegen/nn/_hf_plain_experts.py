"""16-bit experts on `fused_moe`, which show their weights as transformers holds them."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.model.schemes import PLAIN
from cutegen.nn._hf_extras import extras_of, weight_names
from cutegen.nn._hf_layers import (
    ModelExperts,
    activation_of,
    layers_of,
    matches,
    packed_experts,
    weighs_input,
)
from cutegen.nn._layers import Experts

_MARKS = "has_gate", "has_bias", "is_transposed", "is_concatenated"


class PlainExperts(ModelExperts):
    """Unquantized experts whose state has transformers' tensors, so that a model saves as usual.

    `down_proj` and the others are attributes too. They are views where the layouts agree, and
    otherwise copies, so change them with `load_state_dict`.
    """

    _has_packed_state = False

    def __init__(self, module: Any) -> None:
        activation, on_input = activation_of(module), weighs_input(module)
        packed = packed_experts(module, PLAIN)
        super().__init__(packed, activation=activation, router_weight_on_input=on_input)
        self._marks = {mark: getattr(module, mark) for mark in _MARKS}
        self._intermediate = module.down_proj.shape[1 if module.is_transposed else 2]
        self._names = weight_names(module)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_names", ()):
            return super().__getattr__(name)
        down, is_bias = self.get_buffer("down_values"), name.endswith("_bias")
        if name.startswith("down"):
            values = self.get_buffer("down_bias") if is_bias else down[..., : self._intermediate]
        else:
            up = self.get_buffer("up_values")[..., : down.shape[1]]
            padded = self.get_buffer("up_bias") if is_bias else up
            parts = padded.unflatten(1, (-1, down.shape[2]))[:, :, : self._intermediate]
            ordered = parts if self._marks["is_concatenated"] else parts.transpose(1, 2)
            values = ordered.flatten(1, 2)
        if is_bias:
            return values.to(down.dtype)
        return values.mT if self._marks["is_transposed"] else values

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination |= {prefix + name: getattr(self, name).contiguous() for name in self._names}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {prefix + name: name for name in self._names}
        unexpected_keys += [x for x in state_dict if x.startswith(prefix) and x not in keys]
        missing_keys += [key for key in keys if key not in state_dict]
        tensors: dict[str, Tensor] = {}
        is_assigned = local_metadata.get("assign_to_params_buffers")
        for key, name in keys.items():
            own = getattr(self, name)
            given = state_dict.get(key, own)
            if given.shape != own.shape:
                error_msgs.append(
                    f"{key} has shape {list(given.shape)}; expected {list(own.shape)}"
                )
                return
            tensors[name] = given.to(given.device if is_assigned else own.device, own.dtype)
        other = Experts(packed_experts(SimpleNamespace(**tensors, **self._marks), PLAIN))
        if is_assigned:
            self._buffers = other._buffers
        else:
            for name, buffer in self.named_buffers(remove_duplicate=False):
                buffer.copy_(other.get_buffer(name))


def replace_plain_experts(model: Any, skip: Sequence[str]) -> None:
    """Run the experts that are still in floats on `fused_moe`, where it has their arithmetic."""
    for name in [name for name, x in layers_of(model) if not isinstance(x, torch.nn.Linear)]:
        module = model.get_submodule(name)
        if weighs_input(module):  # Llama 4's block has been changed to call cutegen's experts.
            model.set_submodule(name, PlainExperts(module))
        elif not (matches(name, skip) or extras_of(module)):
            with contextlib.suppress(ArgumentError):  # transformers' own module then stays
                model.set_submodule(name, PlainExperts(module))
