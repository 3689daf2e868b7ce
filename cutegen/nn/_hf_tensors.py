"""Matching a checkpoint's tensors with a transformers model's, so that none is left over."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from cutegen._errors import CheckpointError
from cutegen.nn import _hf_float_experts as float_experts
from cutegen.nn import _hf_transforms
from cutegen.nn._accounting import LayerTensors, refuse_unused
from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._hf_names import StoredNames, classes_of
from cutegen.nn._stored import floats
from cutegen.nn._stored_experts import ROUTER_BIAS

# Modules that a text model's logits do not depend on: the encoders of other modalities, their
# projections, and multi-token prediction (MTP) heads.
_SIDE_MODULE = re.compile(
    r"(?:model\.)?(?:language_model\.)?(?P<name>visual|(vision|audio)_\w+|embed_(vision|audio)"
    r"|multi_modal_projector|mm_projector|mtp|mtp_\w+)\."
)
# Older checkpoints store buffers that models now compute from their configs.
_COMPUTED = re.compile(r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)$")
_MTP_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.([0-9]+)\.")


def check_shape(
    checkpoint: Checkpoint, name: str, wanted: Sequence[int], stored: Sequence[int]
) -> None:
    if list(stored) != list(wanted):
        raise CheckpointError(
            f"{checkpoint._config.whole.path} gives {name} the shape {list(wanted)}, but it is "
            f"stored as {list(stored)}"
        )


def check_bias(checkpoint: Checkpoint, layer: str, wanted: bool, bias: Tensor | None) -> None:
    """Check that a layer stores a bias exactly if the model has one.

    GPTQ's tools have written all-zero biases for layers that have none, so those pass.
    """
    folder = checkpoint._tensors.folder
    if wanted and bias is None:
        raise CheckpointError(f"{folder} has no bias for {layer}, but the model's layer has one")
    if not wanted and bias is not None and bias.any():
        raise CheckpointError(f"{folder} has a bias for {layer}, but the model's layer has none")


def check_all_have_a_place(
    model: Any, checkpoint: Checkpoint, names: StoredNames, replaced: Collection[str]
) -> None:
    """Refuse the stored tensors that nothing will read. This needs only their names.

    A layer that goes through `Checkpoint` accounts for all the tensors under its name.
    """
    tensors, state = checkpoint._tensors, model.state_dict()
    layers = {*replaced, *filter(None, (_quantized_layer(checkpoint, names, x) for x in state))}
    placed = {x for layer in layers for x in LayerTensors(tensors, names.layer(layer)).names()}
    placed -= {names.layer(layer) + ROUTER_BIAS for layer in layers}
    placed |= {names.tensor(name) for name in state if name.rpartition(".")[0] not in layers}
    for name, module in model.named_modules():
        if name not in layers and float_experts.is_stack(module, "down_proj"):
            placed.update(float_experts.stored_names(checkpoint, names.layer(name)))
    placed.update(_hf_transforms.stored_names(model, checkpoint._transforms, names))
    modules = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    ignored = model._keys_to_ignore_on_load_unexpected or ()

    def is_harmless(name: str) -> bool:
        side = _SIDE_MODULE.match(name)
        return bool(
            (side and side["name"] not in modules)
            or _COMPUTED.search(name)
            or _is_mtp_layer(checkpoint, name)
            or any(re.search(pattern, names.renamed(name)) for pattern in ignored)
        )

    refuse_unused(tensors, (x for x in tensors if x not in placed and not is_harmless(x)))


def _is_mtp_layer(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a tensor is in an MTP layer. DeepSeek and GLM number those after the last."""
    text, layer = checkpoint._config.text, _LAYER.match(name)
    if layer is None or not text.has(*_MTP_COUNTS):
        return False
    return 0 <= int(layer[1]) - text.count("num_hidden_layers") < text.count(*_MTP_COUNTS, least=0)


def _quantized_layer(checkpoint: Checkpoint, names: StoredNames, name: str) -> str | None:
    """Return the layer of a model's tensor, if that is a weight which is stored quantized."""
    layer, _, part = name.rpartition(".")
    return layer if part == "weight" and checkpoint.is_quantized(names.layer(layer)) else None


@torch.no_grad()
def fill(model: Any, checkpoint: Checkpoint, names: StoredNames, replaced: Collection[str]) -> None:
    """Give the model's own parameters and buffers their stored values.

    A checkpoint may keep any one name of a tied weight. If it keeps several with different values,
    they are not tied after all, as in transformers.
    """
    _keep_in_fp32(model)
    model.tie_weights()
    tensors, aliases = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    for tied in aliases.values():
        shared = tensors[tied[0]]
        first, *others = [
            name
            for name in tied
            if names.tensor(name) in checkpoint or _quantized_layer(checkpoint, names, name)
        ] or tied[:1]
        shared.copy_(_values(model, checkpoint, names, first, shared))
        for name in (x for x in others if x.rpartition(".")[0] not in replaced):
            values = _values(model, checkpoint, names, name, shared).to(shared.dtype)
            if not torch.equal(values, shared):
                _untie(model, checkpoint, name, first, values)


def _keep_in_fp32(model: Any) -> None:
    """Keep in fp32 the tensors that the model lists as needing it, such as a router's bias."""
    patterns = [x.replace("*", ".*") for x in model._get_dtype_plan(model.dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _values(
    model: Any, checkpoint: Checkpoint, names: StoredNames, name: str, target: Tensor
) -> Tensor:
    owner, _, part = name.rpartition(".")
    if float_experts.is_stack(module := model.get_submodule(owner), part):
        values = float_experts.values(checkpoint, names.layer(owner), module, part)
    elif layer := _quantized_layer(checkpoint, names, name):  # such as a router or an embedding
        matrix = checkpoint._matrix(names.layer(layer), classes_of(module))
        has_bias = isinstance(getattr(module, "bias", None), Tensor)
        check_bias(checkpoint, names.layer(layer), has_bias, matrix.bias)
        values = matrix.weight.dequantize()
    else:
        values = checkpoint.tensor(names.tensor(name))
        if target.is_floating_point():
            floats(f"{checkpoint._tensors.folder}: {names.tensor(name)}", values)
    check_shape(checkpoint, name, target.shape, values.shape)
    return values


def _untie(model: Any, checkpoint: Checkpoint, name: str, first: str, values: Tensor) -> None:
    owner, _, part = name.rpartition(".")
    module = model.get_submodule(owner)
    if module is model.get_submodule(first.rpartition(".")[0]):
        raise CheckpointError(
            f"{checkpoint._tensors.folder} has different values for {first} and {name}, which are "
            "one module's"
        )
    is_parameter = isinstance(getattr(module, part), Parameter)
    setattr(module, part, Parameter(values, requires_grad=False) if is_parameter else values)
    model.all_tied_weights_keys.pop(name, None)
    if module is model.get_output_embeddings():  # or the next `tie_weights` would undo this
        model.config.tie_word_embeddings = False
