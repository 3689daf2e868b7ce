"""What all kinds of served layer have in common."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cutegen import UnsupportedError
from cutegen.generator import plan, plan_range


class Limits(NamedTuple):
    """The largest batch that the engine can form."""

    tokens: int
    requests: int
    length: int  # of one request


class Needs(NamedTuple):
    """The kernels that a layer can launch, and the workspace that vLLM's profile run would miss."""

    kernels: tuple[str, ...]
    unprofiled_bytes: int


class Served(Protocol):
    """The object through which a layer runs on cutegen."""

    detail: str  # for the table

    @property
    def signature(self) -> Hashable:
        """Layers that share it need the same kernels."""

    def needs(self, limits: Limits) -> Needs: ...


def class_of(module: torch.nn.Module) -> str:
    """Return the full name of a module's class, which can be matched without importing a model."""
    return f"{type(module).__module__}.{type(module).__name__}"


def model_classes(*names: str) -> tuple[str, ...]:
    return tuple(f"vllm.model_executor.models.{name}" for name in names)


def transformers_classes(kind: str) -> tuple[str, ...]:
    """Return one kind of class of the models that vLLM runs on the Transformers library's code."""
    return tuple(
        f"transformers.models.{model.lower()}.modeling_{model.lower()}.{model}{kind}"
        for model in ("Llama", "Qwen2")
    )


def meta(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def outline(tensors: Iterable[Tensor | None]) -> Hashable:
    return tuple(None if x is None else (x.shape, x.dtype) for x in tensors)


def parameters(layer: torch.nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the layer's own parameters that have the prefix, by the rest of their names."""
    found = layer.named_parameters(recurse=False)
    return {name.removeprefix(prefix): x.data for name, x in found if name.startswith(prefix)}


def replace_method(layer: Any, holder: Any, method: Any) -> None:
    """Make a linear layer call `method`. `holder` is what keeps its quantization method."""
    holder.quant_method = method
    if hasattr(layer, "scheme"):  # vLLM's own table would name the kernel that it holds
        layer.scheme = None


def release(layer: torch.nn.Module, names: Iterable[str]) -> None:
    """Free parameters that have been packed. Models still ask them for their dtype and device."""
    for name in names:
        empty = getattr(layer, name).data.new_empty(0)
        layer.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))


class LoadsOnce:
    """A quantization method whose weights are ready when it is made, and cannot be replaced."""

    _is_loaded = False

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("vLLM's own method creates and loads the weights")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self._is_loaded:
            raise UnsupportedError(
                "the weights of a layer that runs on cutegen cannot be reloaded; restart the "
                "engine, or run it with CUTEGEN_VLLM=attention"
            )
        self._is_loaded = True


def over_token_counts(call: Callable[[int], Any], most: int) -> Needs:
    """Return what a layer needs for up to `most` tokens. vLLM profiles it with that many."""
    every, profiled = plan_range(call, range(1, most + 1)), plan(call, most)
    return Needs(every.kernels, every.workspace_bytes - profiled.workspace_bytes)
