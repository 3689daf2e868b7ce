"""Registering ops with torch, and the private parts of torch that make an eager call cheap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutegen._errors import ArgumentError
from cutegen.ops import _autograd, _mutated_views
from cutegen.ops._autograd import mark_written as mark_written

_LIBRARY = torch.library.Library("cutegen", "DEF")
_autograd.define_no_backward(_LIBRARY)
_empty_strided_cuda: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]
_PLAIN = (Tensor, torch.nn.Parameter)


def needs_dispatcher(
    arguments: Sequence[Any], required: Sequence[int], optional: Sequence[int]
) -> bool:
    """Whether autograd, a tracer, a profiler or a tensor subclass has to see this call.

    If nothing does, the op's kernel is called directly: the dispatcher's trips through Python would
    otherwise be a large part of an eager call's time. Whatever is not a plain CUDA tensor takes the
    long way, which has the checks for it. `required` and `optional` are the places of the tensors.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    ):
        return True
    tracking = torch.is_grad_enabled()
    for index in (*required, *[i for i in optional if arguments[i] is not None]):
        tensor = arguments[index]
        if type(tensor) not in _PLAIN or not tensor.is_cuda or (tracking and tensor.requires_grad):
            return True
        # Such a tensor's values are not those in its memory. The dispatcher materializes them.
        if tensor.is_neg() or tensor._is_zerotensor():
            return True
    return False


def current_stream(device_index: int) -> int:
    """The raw handle, without building a torch.cuda.Stream."""
    return torch._C._cuda_getCurrentRawStream(device_index)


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
        return op(*(x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments))

    return kernel
