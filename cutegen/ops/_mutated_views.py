"""Writing to views correctly under torch.compile.

To functionalize an op that writes to a view, torch passes the view's base and makes the view again
from its storage offset. That goes wrong in two ways. Inductor takes a symbolic offset for 0, so
`append_kv(k, v, *pool.unbind(1), slots)` would write V over K. And the offset counts from the start
of the storage, so it is wrong for a base that is itself a slice, such as one layer's pool.

Each mutating op therefore has a private twin that takes the bases, and the place of each view
relative to its base. Functionalization calls the twin, which makes the views when it runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode


def route_through_bases(
    library: torch.library.Library,
    op: Any,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> None:
    """Define the twin of `op`, whose first arguments are the tensors that it writes."""
    written = sum(argument.is_write for argument in op._schema.arguments)
    name = f"_{op._opname}_in_bases"
    other_arguments = str(op._schema).split(", ", written)[-1]
    library.define(
        f"{name}(Tensor(a!)[] bases, SymInt[] places, {other_arguments}",
        tags=(torch.Tag.pt2_compliant_tag,),
    )

    def on_views(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda bases, places, *others: function(*_views(bases, places), *others)

    library.impl(name, on_views(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", on_views(fake), lib=library)
    twin = getattr(getattr(torch.ops, library.ns), name).default

    def functionalize(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        targets = args[:written]
        if any(map(_is_reinterpreted_slice, targets)):
            with mode:
                copies = [target.clone() for target in targets]
                result = func(*copies, *args[written:], **kwargs)
                for target, copy in zip(targets, copies, strict=True):
                    target.copy_(copy)
            return result
        if any(_base(target) is not target for target in targets):
            func, args = twin, (*_bases_and_places(targets), *args[written:])
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize, lib=library)


def _base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of within the graph, or else `tensor` itself."""
    # Inference mode does not track views, so functional tensors record their bases themselves.
    attribute = "_inference_mode_base" if torch.is_inference_mode_enabled() else "_base"
    base: Tensor | None = getattr(tensor, attribute, None)
    return tensor if base is None or base.dtype != tensor.dtype else base


def _is_reinterpreted_slice(tensor: Tensor) -> bool:
    """Whether `tensor` comes from a `view(dtype)` that starts past the start of its storage.

    Such a view hides its base, so torch writes to a copy of it. torch 2.11 takes that copy from the
    wrong place, which an explicit copy avoids.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports sympy

    base: Any = _base(tensor)
    is_view = not torch._is_functional_tensor_base(base.elem)
    return is_view and not statically_known_true(base.storage_offset() == 0)


def _bases_and_places(views: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Describe each view by its base's index, its rank, its offset, its shape and its strides."""
    bases = list({id(base): base for base in map(_base, views)}.values())
    places = []
    for view in views:
        index = next(i for i, base in enumerate(bases) if base is _base(view))
        offset = view.storage_offset() - bases[index].storage_offset()
        # Inductor evaluates arithmetic on a symbolic offset correctly, unless the result equals the
        # offset itself. So the offset travels doubled.
        places += [index, view.dim(), 2 * offset, *view.shape, *view.stride()]
    return bases, places


def _views(bases: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    views = []
    while places:
        index, rank, doubled_offset, *rest = places
        shape, strides, places = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        base = bases[index]
        views.append(base.as_strided(shape, strides, base.storage_offset() + doubled_offset // 2))
    return views
