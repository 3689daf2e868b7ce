"""What a layer may carry beside its weights. A replacement takes it over, or is refused."""

import importlib
from typing import Any

import torch
from torch.nn import Module

_HOOK_TABLES = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks",
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called",
)  # fmt: skip
_EXPERT_FEATURES = {
    "has_post_expert_norm": "a norm after each expert",
    "_is_expert_parallel": "expert parallelism",
}


def extras_of(module: Any) -> str:
    """Name what a linear or expert layer has that cutegen's would drop, if anything."""
    known = weight_names(module)
    tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    # An activation's constants are covered, since the activation is matched by its values.
    extras = [name for name in tensors if name not in known and not name.startswith("act_fn.")]
    extras += [what for flag, what in _EXPERT_FEATURES.items() if getattr(module, flag, False)]
    if _has_own_forward(module):
        extras.append("a forward method of its own")
    return " and ".join(extras)


def weight_names(module: Any) -> list[str]:
    """Return the names of a linear or expert layer's weights and biases."""
    if isinstance(module, torch.nn.Linear):
        return ["weight", "bias"]
    matrices = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*matrices, *(f"{name}_bias" for name in matrices if module.has_bias)]


def _has_own_forward(module: Any) -> bool:
    patched = vars(module).get("_old_forward" if _placement_hook(module) else "forward")
    if patched is not None and getattr(patched, "__func__", None) is not type(module).forward:
        return True
    # transformers wraps the forward method of the experts whose arithmetic its marks describe.
    source = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return not isinstance(module, torch.nn.Linear) and not source.startswith(
        "transformers.integrations."
    )


def _placement_hook(module: Module) -> Any:
    """Return the hook with which `device_map=` moves a layer's inputs to its GPU, if it has one."""
    hook: Any = getattr(module, "_hf_hook", None)
    return hook if type(hook).__name__ == "AlignDevicesHook" and not hook.offload else None


def take_over_hooks(layer: Module, original: Module) -> None:
    """Share the tables of forward hooks, so that the hooks' handles can still remove them."""
    for table in _HOOK_TABLES:
        setattr(layer, table, getattr(original, table))
    if hook := _placement_hook(original):
        importlib.import_module("accelerate.hooks").add_hook_to_module(layer, hook)
