"""cutegen.nn.from_pretrained"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutegen._errors import CheckpointError
from cutegen.emitters.elements import DataType
from cutegen.model import architecture
from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._hf_attention import NAME, check_attention, register_attention, transformers
from cutegen.nn._hf_layers import SKIPPED, ModelExperts, activation_of, layers_of, matches
from cutegen.nn._hf_names import StoredNames
from cutegen.ops import _checks as check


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
    names, made = StoredNames(model, checkpoint._tensors), dict[str, Module]()
    for name, module in layers_of(model):
        stored = names.layer(name)
        if checkpoint.is_quantized(stored) or (format and not matches(name, skip)):
            if isinstance(module, torch.nn.Linear):
                made[name] = linear = checkpoint.linear(stored)
                sides = linear.out_features, linear.in_features
                _check_shape(checkpoint, name, module.weight.shape, sides)
            else:
                experts = checkpoint.experts(stored, activation=(used := activation_of(module)))
                made[name] = ModelExperts.from_state_dict(experts.state_dict(), activation=used)
                _check_shape(checkpoint, name, module.down_proj.shape[:1], [experts.num_experts])
        elif not isinstance(module, torch.nn.Linear):
            raise CheckpointError(
                f"{folder}: {stored} is stored in floats; give a format to make, or load the model "
                f'with transformers and attn_implementation="{NAME}"'
            )
    computed = _computed(model)
    for name in made:
        model.set_submodule(name, Module())
    _fill(model.to_empty(device=device), checkpoint, names)
    for name, values in computed.items():
        model.get_buffer(name).copy_(values)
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


def _computed(skeleton: Any) -> dict[str, Tensor]:
    """The buffers that no checkpoint holds. Any module may fill one, so all are initialised; that
    costs nothing while their parameters have no memory."""
    stored = skeleton.state_dict()
    names = [x for x, _ in skeleton.named_buffers(remove_duplicate=False) if x not in stored]
    for name in names:
        owner, _, part = name.rpartition(".")
        room = torch.zeros_like(skeleton.get_buffer(name), device="cpu")
        setattr(skeleton.get_submodule(owner), part, room)
    skeleton.initialize_weights()
    return {name: skeleton.get_buffer(name) for name in names}


@torch.no_grad()
def _fill(model: Any, checkpoint: Checkpoint, names: StoredNames) -> None:
    model.tie_weights()
    tensors, aliases = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    for tied in aliases.values():  # a checkpoint keeps any one of them
        name = next((x for x in tied if names.tensor(x) in checkpoint), tied[0])
        layer, _, part = name.rpartition(".")
        if part == "weight" and checkpoint.is_quantized(names.layer(layer)):  # such as a router
            values = checkpoint.weight(names.layer(layer)).dequantize()
        else:
            values = checkpoint.tensor(names.tensor(name))
        _check_shape(checkpoint, name, tensors[name].shape, values.shape)
        tensors[name].copy_(values)
