"""The ops are forward only, so autograd gets an error from them and never a missing gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutegen._errors import ArgumentError

# Lets autograd notice if it had saved the old contents of these tensors.
mark_written: Callable[[Sequence[Tensor]], None] = torch._C._increment_version


def define_no_backward(library: torch.library.Library) -> None:
    """Define the op that a backward pass calls.

    torch.compile traces that pass ahead of time. As an op of its own, the refusal waits until the
    pass really runs.
    """

    def refuse(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        raise NotImplementedError("cutegen's ops are forward only: they have no backward pass")

    library.define("no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
    library.impl("no_backward", refuse, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "cutegen::no_backward",
        lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
        lib=library,
    )


def forward_only(op: Any) -> Callable[..., Any]:
    """Return the kernel for the Autograd key of `op`, whose first arguments it may write."""
    names = [argument.name for argument in op._schema.arguments]
    written = sum(argument.is_write for argument in op._schema.arguments)

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def kernel(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(names, arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            if written:
                raise ArgumentError(
                    f"{names[0]} is written and a tensor requires grad, but cutegen's ops are "
                    "forward only; call them under torch.no_grad()"
                )
            inputs = [x for value in arguments for x in _items(value)]
            return _NoBackward.apply(lambda: below_autograd(*arguments), *inputs)  # type: ignore[no-untyped-call]
        mark_written(arguments[:written])
        return below_autograd(*arguments)

    return kernel


def _items(argument: Any) -> list[Any]:
    """Autograd does not look into a list of tensors."""
    return argument if isinstance(argument, list) else [argument]


def _refuse_tangents(names: Sequence[str], arguments: Sequence[Any]) -> None:
    for name, value in zip(names, arguments, strict=False):
        tensors = (x for x in _items(value) if isinstance(x, Tensor))
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise ArgumentError(
                f"{name} has a forward-mode tangent, but cutegen's ops have no derivatives"
            )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            torch.ops.cutegen.no_backward(gradients[0], *like) if needed else None
            for like, needed in zip(ctx.inputs, ctx.needs_input_grad[1:], strict=True)
        )
