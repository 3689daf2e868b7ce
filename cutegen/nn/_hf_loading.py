"""Loading a transformers model from a quantized checkpoint, straight onto cutegen's layers."""

import importlib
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
from cutegen.nn import _hf_transforms
from cutegen.nn._checkpoint import Checkpoint, check_device
from cutegen.nn._hf_attention import NAME, check_attention, register_attention, transformers
from cutegen.nn._hf_extras import extras_of
from cutegen.nn._hf_float_experts import check_gate
from cutegen.nn._hf_layers import (
    SKIPPED,
    ModelExperts,
    activation_of,
    checked_skip,
    layers_of,
    matches,
    weighs_input,
)
from cutegen.nn._hf_names import StoredNames, classes_of
from cutegen.nn._hf_plain_experts import replace_plain_experts
from cutegen.nn._hub import folder_of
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
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    quantize_activations: bool = True,
) -> Any:
    """Load a transformers causal language model that runs on cutegen's attention and layers.

    The quantized layers go straight from the files to the device, so no quantization tool's package
    is needed. Of a multimodal model such as Llama 4 or Mistral 3, it loads the text model. It shows
    transformers' progress bar, and needs the `transformers` extra.

    Args:
        folder: A local folder with config.json and safetensors files, in any format that
            `Checkpoint` reads. A string that names no local path is a Hugging Face Hub id.
        device: Where to pack and keep the model.
        dtype: The activations' dtype, bfloat16 or float16. The default is the config's, or
            bfloat16 if that is neither.
        format: Also quantize the layers that are stored in floats, as `replace_layers` does.
        group_size: Columns that share a scale, for `format`.
        zero_point: Quantize asymmetrically, for `format`.
        skip: Wildcards for the names of layers that `format` leaves in floats, and of experts in
            floats that stay on transformers' own module. The default has the output layer and the
            routers.
        revision: The branch, tag or commit of a Hub id.
        cache_dir: Where downloads are kept. The default is Hugging Face's cache.
        token: The access token for a private or gated repository. The default is the saved one.
        local_files_only: Take a Hub id from the cache, without the network.
        quantize_activations: False keeps the activations in 16 bits, as in `Checkpoint`.

    Returns:
        The model, in evaluation mode and without gradients.

    Raises:
        ArgumentError: An option is illegal, or `revision` is given for a local folder.
        CheckpointError: The folder cannot be downloaded, is incomplete or ambiguous, or has a
            tensor or a quantization setting that would go unused and is not known to be harmless.
        UnsupportedError: transformers or the GPU is missing, or the model has attention of its own.

    Examples:
        >>> model = cutegen.nn.from_pretrained("my-model", device="cuda")
        >>> logits = model(torch.tensor([[1, 20, 30]], device="cuda")).logits
        >>> logits.shape == (1, 3, model.config.vocab_size)
        True
    """
    check_device(device)  # These checks come before a long download.
    if dtype is not None:
        check.dtype("dtype", dtype, check.TYPES_16_BIT)
    skip = checked_skip(skip)
    folder = folder_of(
        folder, revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only
    )
    options: dict[str, Any] = {"group_size": group_size, "zero_point": zero_point}
    options["quantize_activations"] = quantize_activations
    checkpoint = Checkpoint(folder, device=device, format=format, **options)
    model = _skeleton(checkpoint, dtype)
    names, replaced = StoredNames(model, checkpoint._tensors), dict[str, Any]()
    if model.config.model_type == "llama4_text":
        llama4 = importlib.import_module("cutegen.nn._hf_llama4")
        for name in llama4.experts_of(model):
            if checkpoint.is_quantized(names.layer(name)) or not matches(name, skip):
                llama4.prepare(model, name)
    for name, module in layers_of(model):
        stored = names.layer(name)
        if checkpoint.is_quantized(stored) or (format and not matches(name, skip)):
            replaced[name] = module
    stored_tensors.check_all_have_a_place(model, checkpoint, names, replaced)
    made = {}
    progress = transformers("utils.logging").tqdm
    for name, module in progress(replaced.items(), desc="Packing layers") if replaced else ():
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
    replace_plain_experts(model, skip)
    _hf_transforms.apply(model, checkpoint._transforms, names)
    return model.eval().requires_grad_(False)


def _linear(checkpoint: Checkpoint, name: str, stored: str, module: Any) -> Module:
    matrix = checkpoint._matrix(stored, classes_of(module), transformed=True)
    stored_tensors.check_shape(checkpoint, name, module.weight.shape, matrix.weight.shape)
    stored_tensors.check_bias(checkpoint, stored, module.bias is not None, matrix.bias)
    rows, columns = map(range, matrix.weight.shape)
    return assembly.linear(matrix, rows, columns, checkpoint._static_scale([stored], matrix.scheme))


def _experts(checkpoint: Checkpoint, name: str, stored: str, module: Any) -> Module:
    on_input = weighs_input(module)
    if not on_input and (extras := extras_of(module)):
        raise CheckpointError(
            f"{checkpoint._tensors.folder}: {name} has {extras}, which cutegen's experts would "
            "drop; load the model with transformers"
        )
    activation, matrices = activation_of(module), checkpoint._expert_matrices(stored)
    gate, up, down = matrices.gate, matrices.up, matrices.down
    wanted = module.down_proj.mT if module.is_transposed else module.down_proj
    stored_tensors.check_shape(checkpoint, f"{name}.down_proj", wanted.shape, down.weight.shape)
    check_gate(checkpoint, stored, module, is_stored=gate is not None)
    for matrix in filter(None, (gate, up, down)):
        stored_tensors.check_bias(checkpoint, stored, module.has_bias, matrix.bias)
    packed = matrices.packed(checkpoint._static_scales(matrices))
    return ModelExperts(
        packed,
        activation=activation,
        router_weight_on_input=on_input,
        power_of_two=matrices.power_of_two,
        activation_dtype=matrices.activation_dtype,
        amax_limit=matrices.amax_limit,
    )


def _skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    """Build the model on the meta device, so that its float weights take no memory."""
    library, whole = transformers(), checkpoint._config.whole
    if dtype is None:
        is_fp16 = architecture.dtype_of(checkpoint._config) == DataType.f16
        dtype = torch.float16 if is_fp16 else torch.bfloat16
    if whole.word("model_type") not in library.CONFIG_MAPPING:
        whole.refuse("model_type", f"transformers {library.__version__} has no such model")
    check_attention(whole.word("model_type"))
    dropped = "quantization_config", "compression_config", "auto_map"
    config = library.AutoConfig.for_model(
        **{key: value for key, value in whole.values.items() if key not in dropped}
    )
    if config.model_type == "mistral3":  # It has no causal class, and only feeds its text model.
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        config = config.text_config
    if type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
        whole.refuse("model_type", "transformers has no causal language model for it")
    register_attention()
    with torch.device("meta"):
        model = library.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=NAME
        )
    if whole.path.with_name("generation_config.json").exists():
        model.generation_config = library.GenerationConfig.from_pretrained(whole.path.parent)
    return model


def _computed(skeleton: Any) -> dict[str, Tensor]:
    """Return the buffers that the model computes and no checkpoint holds.

    Any module may fill one, so all modules are initialized. That costs nothing while their
    parameters are on the meta device.
    """
    stored = skeleton.state_dict()
    names = [x for x, _ in skeleton.named_buffers(remove_duplicate=False) if x not in stored]
    for name in names:
        owner, _, part = name.rpartition(".")
        room = torch.zeros_like(skeleton.get_buffer(name), device="cpu")
        setattr(skeleton.get_submodule(owner), part, room)
    skeleton.initialize_weights()
    return {name: skeleton.get_buffer(name) for name in names}
