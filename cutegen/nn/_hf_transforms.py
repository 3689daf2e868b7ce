"""Giving a transformers model the transforms that its checkpoint asks for at run time."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch.nn import Embedding, Linear, Module

from cutegen.nn._hf_names import StoredNames, classes_of
from cutegen.nn._layers import LinearLayer
from cutegen.nn._stored_transforms import StoredTransforms, wrapped
from cutegen.nn._transformed import Rotation, Scaled


def stored_names(model: Module, transforms: StoredTransforms, names: StoredNames) -> Iterator[str]:
    """Yield the names of the transforms' tensors. Refuse a transform of any but a linear layer."""
    for name, module in list(model.named_modules())[1:]:
        stored, classes = names.layer(name), classes_of(module)
        if type(module) is not Linear:
            # A router may have been a Linear module to the tool.
            is_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
            was_linear = is_matrix and not isinstance(module, Embedding)
            transforms.refuse(stored, [*classes, "Linear"] if was_linear else classes)
        yield from transforms.names(stored, classes)
        if transforms.has_act_scales(stored):
            yield f"{stored}.scales"


def apply(model: Module, transforms: StoredTransforms, names: StoredNames) -> None:
    """Wrap the linear layers and the activations of a model that has all its weights."""
    modules: list[tuple[str, Any]] = list(model.named_modules())[1:]
    rotation = cache(Rotation)  # Layers share a module, so moving the model copies a matrix once.
    for name, module in modules:
        stored = names.layer(name)
        if type(module) is Linear or isinstance(module, LinearLayer):
            widths = ("input", module.in_features), ("output", module.out_features)
            ends = (transforms.matrix(stored, end, width, range(width)) for end, width in widths)
            before, after = (None if matrix is None else rotation(matrix) for matrix in ends)
            model.set_submodule(name, wrapped(module, before, after))
        elif transforms.has_act_scales(stored):
            siblings = model.get_submodule(name.rpartition(".")[0]).children()
            inputs = [getattr(x, "in_features", 0) for x in siblings]
            if (scales := transforms.act_scales(stored, inputs)) is not None:
                model.set_submodule(name, Scaled(module, scales))
