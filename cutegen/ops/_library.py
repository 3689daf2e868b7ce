"""Registering ops with torch, and calling them at the least cost."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutegen import _settings
from cutegen._errors import ArgumentError
from cutegen.jit import kernels
from cutegen.ops import _autograd, _mutated_views
from cutegen.ops._autograd import mark_written as mark_written
from cutegen.ops._layouts import extent_bytes
from cutegen.runtime import green_contexts

_LIBRARY = torch.library.Library("cutegen", "DEF")
_autograd.define_no_backward(_LIBRARY)
_empty_strided_cuda: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]
_PLAIN = (Tensor, torch.nn.Parameter)

T = TypeVar("T")


def needs_dispatcher(required: tuple[Tensor, ...], optional: tuple[Tensor | None, ...]) -> bool:
    """Whether autograd, a tracer, a profiler or a tensor subclass has to see this call.

    If nothing does, the op's kernel is called directly: the dispatcher's trips through Python would
    otherwise be a large part of an eager call's time. Whatever is not a plain CUDA tensor takes the
    long way, which has the checks for it.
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
    for tensor in optional:
        if tensor is not None:
            required += (tensor,)
    for tensor in required:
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


def describe(tensor: Tensor | None) -> Hashable:
    """All that checks and plans may depend on, which leaves out only the address."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def overlaps(out: int, inputs: Sequence[int], extents: Sequence[int]) -> bool:
    """Whether the output's bytes reach into an input's. `extents` has the output's first."""
    end = out + extents[0]
    for index, start in enumerate(inputs, 1):
        if start < end and out < start + extents[index]:
            return True
    return False


def shares_memory(out: Tensor, inputs: Sequence[Tensor | None]) -> bool:
    given = [tensor for tensor in inputs if tensor is not None]
    extents = [extent_bytes(tensor) for tensor in (out, *given)]
    return overlaps(out.data_ptr(), [tensor.data_ptr() for tensor in given], extents)


class Plans(Generic[T]):
    """An op's checked and prepared calls, so that a repeated shape costs one lookup."""

    _LIMIT = 8192

    def __init__(self, make: Callable[..., T]) -> None:
        self._make = make
        self._plans: dict[Hashable, T] = {}

    def get(self, key: Hashable, device_index: int, *arguments: Any) -> T:
        settings = _settings.current()
        if device_index >= 0 and (
            largest := green_contexts.largest_cluster(device_index, current_stream(device_index))
        ):
            settings = settings._replace(largest_cluster=largest)
        key = key, settings, kernels.generation
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= self._LIMIT:
                self._plans.clear()
            plan = self._plans[key] = self._make(settings, *arguments)
        return plan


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


def register_with_out(
    name: str, schema: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Define `name` and `name_out` from functions that take `out`, or None, ahead of the schema's
    arguments. Returns such a function, which calls the right op or goes straight to the kernel."""

    def into(function: Callable[..., Tensor]) -> Callable[..., None]:
        def write(out: Tensor, *arguments: Any) -> None:
            function(out, *arguments)

        return write

    functional = register(
        f"{name}({schema}) -> Tensor", lambda *a: kernel(None, *a), lambda *a: fake(None, *a)
    )
    mutating = register(f"{name}_out(Tensor(a!) out, {schema}) -> ()", into(kernel), into(fake))

    def call(out: Tensor | None, *arguments: Any) -> Tensor:
        if not needs_dispatcher(tuple(a for a in arguments if isinstance(a, Tensor)), (out,)):
            result = kernel(out, *arguments)
            if out is not None:
                mark_written(out)
            return result
        if out is None:
            made: Tensor = functional(*arguments)
            return made
        mutating(out, *arguments)
        return out

    return call
