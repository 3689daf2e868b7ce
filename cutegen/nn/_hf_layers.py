"""Putting cutegen's layers into a transformers model."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutegen._errors import ArgumentError, CheckpointError
from cutegen.emitters import activations
from cutegen.emitters.activations import ACTIVATIONS
from cutegen.emitters.elements import DataType
from cutegen.model import architecture
from cutegen.model.schemes import Scheme
from cutegen.nn import _assembly as assembly
from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._hf_attention import NAME, check_attention, register_attention, transformers
from cutegen.nn._layers import Experts
from cutegen.ops import _checks as check
from cutegen.ops._activations import activate

# The output layer and the routers, which quantisers leave alone.
SKIPPED = ("lm_head", "*.lm_head", "*.gate", "*_gate", "*router*")
_OLD_NAMES = {".mlp.": ".block_sparse_moe."}  # Mixtral's checkpoints keep theirs


class _Experts(Experts):
    """transformers gives the ids ahead of the weights."""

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
    """Quantise a model's linear and expert layers, and put cutegen's in their places.

    `format`, `group_size` and `zero_point` are as for `quantize_weight`. `skip` has wildcards for
    the names of layers to keep. Returns the names of those that were replaced. After an error the
    model is unchanged.
    """
    check.instance("model", model, Module, "torch.nn.Module")
    scheme, made = Scheme.named(format, group_size, zero_point), dict[str, Module]()
    for name, module in _layers(model):
        if not _matches(name, skip):
            try:
                made[name] = _quantized(module, scheme)
            except ArgumentError as error:
                raise type(error)(f"{name}: {error}") from error
    for name, layer in made.items():
        model.set_submodule(name, layer.train(model.training))
    return list(made)


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype | None = None,
    format: str | None = None,
    group_size: int | None = 128,
    zero_point: bool = False,
    skip: Sequence[str] = SKIPPED,
) -> Any:
    """A causal language model from a checkpoint's folder, on cutegen's attention and layers.

    The quantised layers go straight from the files to the device, so no quantiser's package is
    needed. With `format`, the layers in floats are quantised too, as by `replace_layers`. `dtype`
    is the activations': bfloat16 or float16, by default the config's.
    """
    options: dict[str, Any] = {"group_size": group_size, "zero_point": zero_point}
    checkpoint = Checkpoint(folder, device=device, format=format, **options)
    model = _skeleton(checkpoint, dtype)
    made: dict[str, Module] = {}
    for name, module in _layers(model):
        stored = _stored_name(checkpoint, name)
        if checkpoint.is_quantized(stored) or (format and not _matches(name, skip)):
            if isinstance(module, torch.nn.Linear):
                made[name] = linear = checkpoint.linear(stored)
                sides = linear.out_features, linear.in_features
                _check_shape(checkpoint, name, module.weight.shape, sides)
            else:
                experts = checkpoint.experts(stored, activation=(used := _activation(module)))
                made[name] = _Experts.from_state_dict(experts.state_dict(), activation=used)
                _check_shape(checkpoint, name, module.down_proj.shape[:1], [experts.num_experts])
        elif not isinstance(module, torch.nn.Linear):
            raise CheckpointError(
                f"{folder}: {stored} is stored in floats; give a format to make, or load the model "
                f'with transformers and attn_implementation="{NAME}"'
            )
    for name in made:
        model.set_submodule(name, Module())
    _fill(model.to_empty(device=device), checkpoint)
    for name, layer in made.items():
        model.set_submodule(name, layer)
    return model.eval().requires_grad_(False)


def _check_shape(
    checkpoint: Checkpoint, name: str, wanted: Sequence[int], stored: Sequence[int]
) -> None:
    if list(stored) != list(wanted):
        raise CheckpointError(
            f"{checkpoint._config.whole.path} gives {name} the shape {list(wanted)}, but it is "
            f"stored as {list(stored)}"
        )


def _skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    library, whole = transformers(), checkpoint._config.whole
    if dtype is None:
        halves = architecture.dtype_of(checkpoint._config) == DataType.f16
        dtype = torch.float16 if halves else torch.bfloat16
    check.dtype("dtype", dtype, check.HALVES)
    if whole.word("model_type") not in library.CONFIG_MAPPING:
        whole.refuse("model_type", f"transformers {library.__version__} has no such model")
    check_attention(whole.word("model_type"))
    dropped = "quantization_config", "compression_config", "auto_map"
    config = library.AutoConfig.for_model(
        **{key: value for key, value in whole.values.items() if key not in dropped}
    )
    register_attention()
    with torch.device("meta"):
        model = library.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=NAME
        )
    if whole.path.with_name("generation_config.json").exists():
        model.generation_config = library.GenerationConfig.from_pretrained(whole.path.parent)
    return model


@torch.no_grad()
def _fill(model: Any, checkpoint: Checkpoint) -> None:
    """Give every tensor its value: a computed one, or the checkpoint's."""
    for module in model.modules():
        if module._non_persistent_buffers_set:
            model._init_weights(module)
    model.tie_weights()
    filled: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        layer, _, part = name.rpartition(".")
        stored = _stored_name(checkpoint, layer)
        if id(tensor) in filled:
            continue
        if part == "weight" and checkpoint.is_quantized(stored):  # such as a router
            values = checkpoint.weight(stored).dequantize()
        else:
            values = checkpoint.tensor(f"{stored}.{part}".lstrip("."))
        _check_shape(checkpoint, name, tensor.shape, values.shape)
        tensor.copy_(values)
        filled.add(id(tensor))


def _stored_name(checkpoint: Checkpoint, name: str) -> str:
    for new, old in _OLD_NAMES.items():
        start = name.partition(new)[0] + old
        if new in name and (
            f"{start}gate.weight" in checkpoint or checkpoint.is_quantized(f"{start}experts")
        ):
            return name.replace(new, old)
    return name


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(
        fnmatchcase(name, x) for x in ([patterns] if isinstance(patterns, str) else patterns)
    )


def _layers(model: Module) -> Iterator[tuple[str, Any]]:
    """A subclass of Linear has arithmetic of its own. transformers marks its stacked experts."""
    for name, module in list(model.named_modules())[1:]:
        if type(module) is torch.nn.Linear or hasattr(module, "is_transposed"):
            yield name, module


def _quantized(module: Any, scheme: Scheme) -> Module:
    if isinstance(module, torch.nn.Linear):
        matrix = assembly.quantized(module.weight, module.bias, scheme)
        return assembly.linear(matrix, *map(range, module.weight.shape))

    def matrix_of(name: str, rows: slice = slice(None)) -> assembly.Matrix:
        values = getattr(module, name)
        bias = getattr(module, f"{name}_bias")[:, rows] if module.has_bias else None
        oriented = values.mT if module.is_transposed else values
        return assembly.quantized(oriented[:, rows], bias, scheme)

    activation, down = _activation(module), matrix_of("down_proj")
    inner = down.weight.shape[-1]
    halves = _halves(module, inner) if module.has_gate else ()
    gate, up = [matrix_of("gate_up_proj", rows) for rows in halves] or (None, matrix_of("up_proj"))
    return _Experts(assembly.experts(gate, up, down, range(inner)), activation=activation)


def _halves(module: Any, inner: int) -> tuple[slice, slice]:
    if module.is_concatenated:
        return slice(inner), slice(inner, None)
    return slice(0, None, 2), slice(1, None, 2)


def _activation(module: Any) -> str:
    """Models spell theirs in many ways, so this goes by what it computes."""
    values = torch.linspace(-6, 6, 1024, device="cpu").sinh()  # dense around 0, and past any clamp
    gate, up = values, values.roll(300)
    if module.has_gate:
        both = torch.empty(1, 2 * len(values), device="cpu")
        for rows, half in zip(_halves(module, len(values)), (gate, up), strict=True):
            both[0, rows] = half
        theirs = module._apply_gate(both)[0]
    else:
        theirs = module.act_fn(up)
    for name in (x for x in ACTIVATIONS if activations.exists(x, module.has_gate)):
        ours = activate(name, gate if module.has_gate else None, up)
        if torch.allclose(ours, theirs, rtol=1e-5, atol=1e-5):
            return name
    raise ArgumentError(
        f"{type(module).__name__} has an activation that is none of {', '.join(ACTIVATIONS)}"
    )
