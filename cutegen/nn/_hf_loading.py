"""cutegen.nn.from_pretrained"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutegen._errors import CheckpointError
from cutegen.core.dtypes import DataType
from cutegen.model import architecture
from cutegen.nn import _assembly as assembly
from cutegen.nn import _hf_tensors as stored_tensors
from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._hf_attention import NAME, check_attention, register_attention, transformers
from cutegen.nn._hf_extras import extras_of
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

    The quantized layers go straight from the files to the device, so no quantizer's package is
    needed. With `format`, the layers in floats are quantized too, as by `replace_layers`. `dtype`
    is the activations': bfloat16 or float16, by default the config's.

    Raises:
        CheckpointError: The folder is incomplete or ambiguous, or it has a tensor or a quantization
            setting that would go unused and is not known to be harmless.
    """
    options: dict[str, Any] = {"group_size": group_size, "zero_point": zero_point}
    checkpoint = Checkpoint(folder, device=device, format=format, **options)
    model = _skeleton(checkpoint, dtype)
    names, replaced = StoredNames(model, checkpoint._tensors), dict[str, Any]()
    for name, module in layers_of(model):
        stored = names.layer(name)
        if checkpoint.is_quantized(stored) or (format and not matches(name, skip)):
            replaced[name] = module
        elif not isinstance(module, torch.nn.Linear):
            raise CheckpointError(
                f"{folder}: {stored} is not stored as quantized experts that cutegen reads; if "
                "they are in floats, give a format to make, or load the model with transformers "
                f'and attn_implementation="{NAME}"'
            )
    stored_tensors.check_all_have_a_place(model, checkpoint, names, replaced)
    made = {}
    for name, module in replaced.items():
        make = _linear if isinstance(module, torch.nn.Linear) else _experts
        made[name] = make(checkpoint, name, names.layer(name), module)
    computed = _computed(model)
    for name in made:
        model.set_submodule(name, Module())
    stored_tensors.fill(model.to_empty(device=device), checkpoint, names, made)
    for name, values in computed.items():
        model.get_buffer(name).copy_(values)
    for name, layer in made.items():
        model.set_submodule(name, layer)
    return model.eval().requires_grad_(False)


def _linear(checkpoint: Checkpoint, name: str, stored: str, module: Any) -> Module:
    matrix = checkpoint._matrix(stored, stored_tensors.classes_of(module))
    stored_tensors.check_shape(checkpoint, name, module.weight.shape, matrix.weight.shape)
    stored_tensors.check_bias(checkpoint, stored, module.bias is not None, matrix.bias)
    return assembly.linear(matrix, *map(range, matrix.weight.shape))


def _experts(checkpoint: Checkpoint, name: str, stored: str, module: Any) -> Module:
    if extras := extras_of(module):
        raise CheckpointError(
            f"{checkpoint._tensors.folder}: {name} has {extras}, which cutegen's experts would "
            "drop; load the model with transformers"
        )
    activation, matrices = activation_of(module), checkpoint._expert_matrices(stored)
    gate, up, down, _ = matrices
    wanted = module.down_proj.mT if module.is_transposed else module.down_proj
    stored_tensors.check_shape(checkpoint, f"{name}.down_proj", wanted.shape, down.weight.shape)
    if module.has_gate != (gate is not None):
        raise CheckpointError(
            f"{checkpoint._tensors.folder}: {stored} is stored {'with' if gate else 'without'} "
            "gate projections, unlike the model's experts"
        )
    for matrix in filter(None, (gate, up, down)):
        stored_tensors.check_bias(checkpoint, stored, module.has_bias, matrix.bias)
    packed = matrices.packed(range(up.weight.shape[1]))
    return ModelExperts(packed, activation=activation, power_of_two=matrices.power_of_two)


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
