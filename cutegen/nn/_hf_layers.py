"""Putting cutegen's layers into a transformers model."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutegen._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from cutegen.emitters import activations
from cutegen.emitters.activations import ACTIVATIONS
from cutegen.model.schemes import PLAIN, Scheme
from cutegen.nn import _assembly as assembly
from cutegen.nn._hf_extras import extras_of, take_over_hooks
from cutegen.nn._layers import Experts
from cutegen.ops import _checks as check
from cutegen.ops._activations import activate
from cutegen.quant import PackedExperts

# The output layer and the routers, which quantizers leave alone.
SKIPPED = ("lm_head", "*.lm_head", "*.gate", "*.gate.*", "*_gate", "*router*")


class ModelExperts(Experts):
    """Experts with transformers' order of arguments, which has the ids ahead of the weights."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_weights, top_k_index)


def replace_layers(
    model: Module,
    format: str = "int4",
    *,
    group_size: int | None = 128,
    zero_point: bool = False,
    skip: Sequence[str] = SKIPPED,
) -> list[str]:
    """Quantize a model's linear and expert layers, and put cutegen's in their places.

    Forward hooks move to the new layers. Subclasses of `torch.nn.Linear`, which include
    parametrized layers, stay as they are.

    Args:
        model: Any module. It is changed in place.
        format: The weight format, as for `quantize_weight`.
        group_size: Columns that share a scale, as for `quantize_weight`.
        zero_point: Quantize asymmetrically, as for `quantize_weight`.
        skip: Wildcards for the names of layers to keep. The default has the output layer and the
            routers.

    Returns:
        The names of the layers that were replaced.

    Raises:
        ArgumentError: A layer does not fit the format, or has tensors or arithmetic that cutegen's
            layer would drop. The model is then unchanged.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(512, 256))
        >>> cutegen.nn.replace_layers(model, "int4", skip=["1"])
        ['0']
    """
    check.instance("model", model, Module, "torch.nn.Module")
    skip = checked_skip(skip)
    scheme, made = Scheme.named(format, group_size, zero_point), dict[Module, Module]()
    for name, module in layers_of(model):
        if not matches(name, skip):
            try:
                made[module] = _quantized(module, scheme)
            except ArgumentError as error:
                raise type(error)(f"{name}: {error}") from error
    for module, layer in made.items():
        take_over_hooks(layer.train(model.training), module)
    replaced = []
    for name, module in list(model.named_modules(remove_duplicate=False)):  # Layers may be shared.
        if module in made and not matches(name, skip) and model.get_submodule(name) is module:
            model.set_submodule(name, made[module])
            replaced.append(name)
    return replaced


def checked_skip(skip: Any) -> list[str]:
    """Return `skip` as a list of wildcards, which every layer's name can be compared with."""
    skip = SKIPPED if skip is None else skip
    is_one = isinstance(skip, str) or not isinstance(skip, Iterable)
    patterns: list[Any] = [skip] if is_one else list(skip)
    if not all(isinstance(x, str) for x in patterns):
        raise ArgumentTypeError(f"skip is {skip!r}; it must be wildcards, or () to skip nothing")
    return patterns


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, x) for x in patterns)


def layers_of(model: Module) -> Iterator[tuple[str, Any]]:
    """Yield the plain linear layers, and the stacked experts that transformers has marked.

    Subclasses of Linear are left out, since they may have arithmetic of their own.
    """
    for name, module in list(model.named_modules())[1:]:
        if type(module) is torch.nn.Linear or hasattr(module, "is_transposed"):
            yield name, module


def _quantized(module: Any, scheme: Scheme) -> Module:
    if extras := extras_of(module):
        raise UnsupportedError(
            f"{type(module).__name__} has {extras}, which cutegen's layer would drop; add its name "
            "to skip= to keep it as it is"
        )
    if isinstance(module, torch.nn.Linear):
        matrix = assembly.quantized(module.weight, module.bias, scheme)
        return assembly.linear(matrix, range(module.out_features), range(module.in_features))
    activation = activation_of(module)
    return ModelExperts(packed_experts(module, scheme), activation=activation)


def packed_experts(module: Any, scheme: Scheme) -> PackedExperts:
    """Pack the weights of transformers' experts. With PLAIN they stay in 16 bits."""

    def matrix_of(name: str, rows: slice = slice(None)) -> assembly.AnyMatrix:
        values = getattr(module, name)
        bias = getattr(module, f"{name}_bias")[:, rows] if module.has_bias else None
        oriented = values.mT if module.is_transposed else values
        if scheme == PLAIN:
            return assembly.FloatMatrix(oriented[:, rows].detach(), bias)
        return assembly.quantized(oriented[:, rows], bias, scheme)

    down = matrix_of("down_proj")
    intermediate = down.weight.shape[-1]
    gate_up = _gate_up_rows(module, intermediate) if module.has_gate else ()
    gate, up = [matrix_of("gate_up_proj", rows) for rows in gate_up] or (None, matrix_of("up_proj"))
    return assembly.experts(gate, up, down)


def weighs_input(module: Module) -> bool:
    """Whether the router's weights apply to the experts' input, which only Llama 4's are marked as.

    Those experts have a forward method of their own, but its arithmetic is known.
    """
    return bool(getattr(module, "router_weight_on_input", False))


def _gate_up_rows(module: Any, intermediate: int) -> tuple[slice, slice]:
    if module.is_concatenated:
        return slice(intermediate), slice(intermediate, None)
    return slice(0, None, 2), slice(1, None, 2)


def activation_of(module: Any) -> str:
    """Identify the experts' activation by its values, since models spell it in many ways."""
    values = torch.linspace(-6, 6, 1024, device="cpu").sinh()  # dense around 0, and past any clamp
    gate, up = values, values.roll(300)
    if module.has_gate:
        both = torch.empty(1, 2 * len(values), device="cpu")
        for rows, projection in zip(_gate_up_rows(module, len(values)), (gate, up), strict=True):
            both[0, rows] = projection
        theirs = module._apply_gate(both)[0]
    else:
        theirs = module.act_fn(up)
    names = list(ACTIVATIONS)
    if module.has_gate:
        limits = (getattr(module, key, None) for key in ("limit", "swiglu_limit"))
        for limit in (x for x in limits if isinstance(x, int | float)):
            names += [activations.with_limit(limit, x) or "silu" for x in ("swiglu", "swiglustep")]
    for name in (x for x in names if activations.exists(x, module.has_gate)):
        ours = activate(name, gate if module.has_gate else None, up)
        if torch.allclose(ours, theirs, rtol=1e-5, atol=1e-5):
            return name
    raise ArgumentError(
        f"{type(module).__name__} has an activation that is none of {', '.join(ACTIVATIONS)}"
    )
