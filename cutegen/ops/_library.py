"""Registering ops with torch, and the private parts of torch that make an eager call cheap."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from cutegen._errors import ArgumentError
from cutegen.ops import _autograd, _mutated_views

_LIBRARY = torch.library.Library("cutegen", "DEF")
_autograd.define_no_backward(_LIBRARY)
_empty_strided_cuda: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]
_TensorGuards: Any = vars(torch._C._dynamo.guards)["TensorGuards"]
_PLAIN = (Tensor, torch.nn.Parameter)
F = TypeVar("F")

# Gives a device's raw stream handle, without building a torch.cuda.Stream. CPU builds lack it.
current_stream: Callable[[int], int] = vars(torch._C).get("_cuda_getCurrentRawStream", lambda _: 0)


def is_watched() -> bool:
    """Whether a tracer, a profiler or forward-mode autograd has to see this thread's calls."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def constant_when_compiling(function: F) -> F:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_plain(tensor: Any) -> bool:
    """Whether a kernel may take this argument as it lies in memory, unseen by the dispatcher."""
    return (
        type(tensor) in _PLAIN
        and tensor.is_cuda
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        # The values of these tensors are not those in their memory.
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Whether this is a strided tensor of torch's own class, on any device."""
    return type(tensor) in _PLAIN and tensor.layout == torch.strided


def tensor_guard(tensor: Tensor, with_geometry: bool) -> Callable[[Any], bool]:
    """Return a test of whether an object is a tensor like this one. It is Dynamo's, and takes a
    fifth of the time of asking the tensor for each property.

    It compares the Python type, the dispatch keys, the dtype, the device, `requires_grad` and the
    rank, so `is_plain` holds for both tensors or for neither. `with_geometry` adds the sizes and
    the strides.
    """
    sizes, strides = (
        [list(x) if with_geometry else [None] * len(x)] for x in (tensor.shape, tensor.stride())
    )
    guards = _TensorGuards(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[[Any], bool] = guards.check
    return check


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device_index: int
) -> Tensor:
    """On the current device this is Inductor's way, at a third of torch.empty's cost.

    It takes plain tuples only, and no torch.Size.
    """
    if device_index == torch._C._cuda_getDevice():
        return _empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(
        shape, strides, dtype=dtype, device=torch.device("cuda", device_index)
    )


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define a forward-only op. The tensors that it writes are its first arguments."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # One kernel for all devices, so that a CPU tensor gets our error and not the dispatcher's.
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cutegen::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.cutegen, name).default
    _LIBRARY.impl(name, _autograd.forward_only(op), "Autograd")
    if op._schema.is_mutable:
        _LIBRARY.impl(name, _resolving_negation(op), "Negative")
        _mutated_views.route_through_bases(_LIBRARY, op, kernel, fake)
    return op


def _resolving_negation(op: Any) -> Callable[..., Any]:
    """Stand in for torch's fallback for negated views, which fails on an op that writes."""

    def kernel(*arguments: Any) -> Any:
        for declared, value in zip(op._schema.arguments, arguments, strict=False):
            if declared.is_write and value.is_neg():
                raise ArgumentError(
                    f"{declared.name} is a lazily negated view, which a kernel cannot write to"
                )
        return op(*map(_resolved, arguments))

    return kernel


def _resolved(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_resolved, argument))
    return argument.resolve_neg() if isinstance(argument, Tensor) else argument
