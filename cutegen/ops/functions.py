"""cutegen.generator.score_mod, mask_mod and epilogue, and the math functions for them."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentTypeError
from cutegen.core import tracer
from cutegen.core.expr import ACTIVATION, EPILOGUE, MASK_MOD, SCORE_MOD
from cutegen.ops import _library as library
from cutegen.ops._tracing import TracedFunction


def score_mod(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a function that changes each attention score before the softmax.

    The ops also take the plain function. Tracing it here shows its errors at once, and fixes the
    Python values that it captures.

    Args:
        function: Takes FlexAttention's `(score, batch, head, q_pos, kv_pos)`, and returns the new
            score. Its keyword-only parameters are tensors or numbers, which a call gives in
            `mod_args`.

    Returns:
        The value for an attention op's `score_mod`. Calling it on tensors calls `function`, which
        gives a reference result.

    Raises:
        ArgumentError: The function cannot be traced. The message gives its file and line.

    Examples:
        >>> @cutegen.generator.score_mod
        ... def alibi(score, batch, head, q_pos, kv_pos, *, slopes):
        ...     return score - slopes[head] * abs(q_pos - kv_pos)
        >>> alibi(torch.zeros(3), 0, 1, 2, torch.arange(3), slopes=torch.tensor([1.0, 0.5]))
        tensor([-1.0000, -0.5000,  0.0000])
    """
    return TracedFunction(function, SCORE_MOD)


def mask_mod(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a function that says which keys a query sees.

    Args:
        function: Takes FlexAttention's `(batch, head, q_pos, kv_pos)`, and returns True for a
            visible key. Its keyword-only parameters are tensors or numbers, which a call gives in
            `mod_args`.

    Returns:
        The value for an attention op's `mask_mod`. Calling it on tensors calls `function`.

    Raises:
        ArgumentError: The function cannot be traced. The message gives its file and line.

    Examples:
        >>> @cutegen.generator.mask_mod
        ... def prefix_lm(batch, head, q_pos, kv_pos, *, prefix):
        ...     return (kv_pos <= q_pos) | (kv_pos < prefix)
        >>> prefix_lm(0, 0, 0, torch.arange(3), prefix=2)
        tensor([ True,  True, False])
    """
    return TracedFunction(function, MASK_MOD)


def epilogue(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a function of a GEMM's fp32 result, or an activation for experts.

    Args:
        function: For a dense GEMM, it takes `(value)` or `(value, row, column)`. For experts, it
            takes `(x)` or `(gate, up)`. Its keyword-only parameters are tensors or numbers, which a
            call gives in `epilogue_args` or `activation_args`.

    Returns:
        The value for a GEMM's `epilogue` or for `fused_moe`'s `activation`. Calling it on tensors
        calls `function`.

    Raises:
        ArgumentError: The function cannot be traced. The message gives its file and line.

    Examples:
        >>> @cutegen.generator.epilogue
        ... def add_residual(value, row, column, *, residual):
        ...     return value + residual[row, column]
        >>> add_residual(torch.ones(2), 1, torch.arange(2), residual=torch.eye(2))
        tensor([1., 2.])
    """
    is_gated = not isinstance(function, TracedFunction) and _takes_gate_and_up(function)
    return TracedFunction(function, ACTIVATION if is_gated else EPILOGUE)


@library.constant_when_compiling
def _takes_gate_and_up(function: Any) -> bool:
    return callable(function) and tracer.parameters_of(function, EPILOGUE)[0] == 2


def _apply(op: str, on_tensors: Callable[..., Tensor], *operands: Any) -> Any:
    """Record an operation if an operand is traced, and otherwise let torch compute it."""
    if any(isinstance(x, tracer.Value) for x in operands):
        return tracer.apply(op, *operands)
    for x in operands:
        if not isinstance(x, Tensor | numbers.Real):
            raise ArgumentTypeError(f"{x!r} is not a traced value, a tensor or a number")
    like = next((x for x in operands if isinstance(x, Tensor)), None)
    if like is None:
        # In a traced function, the result must be a number and not a tensor.
        dtypes = [torch.float64 if isinstance(x, float) else None for x in operands]
        return on_tensors(*map(lambda x, t: torch.tensor(x, dtype=t), operands, dtypes)).item()
    return on_tensors(*(_as_tensor(x, operands[-2:], like.device) for x in operands))


def _as_tensor(x: Any, values: tuple[Any, ...], device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x
    is_double = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in values)
    dtype = torch.float64 if is_double and isinstance(x, float) else None
    return torch.full((), x, dtype=dtype, device=device)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Return `a` where the condition holds, and otherwise `b`.

    This takes the place of `if` in a traced function. Both `a` and `b` are always computed.

    Args:
        condition: A traced bool, a tensor of bools or a bool.
        a: A traced value, a tensor or a number.
        b: Another.

    Returns:
        A value of the common type of `a` and `b`.

    Raises:
        ArgumentError: An argument is none of these.

    Examples:
        >>> cutegen.generator.where(torch.tensor([True, False]), 1, 2)
        tensor([1, 2])
    """
    return _apply("where", torch.where, condition, a, b)


def minimum(a: Any, b: Any) -> Any:
    """Return the smaller of two values, or NaN if either is NaN.

    Args:
        a: A traced value, a tensor or a number.
        b: Another.

    Returns:
        A value of their common type.

    Raises:
        ArgumentError: An argument is none of these.

    Examples:
        >>> cutegen.generator.minimum(torch.tensor([1, 5]), 3)
        tensor([1, 3])
    """
    return _apply("min", torch.minimum, a, b)


def maximum(a: Any, b: Any) -> Any:
    """Return the larger of two values, or NaN if either is NaN.

    Args:
        a: A traced value, a tensor or a number.
        b: Another.

    Returns:
        A value of their common type.

    Raises:
        ArgumentError: An argument is none of these.

    Examples:
        >>> cutegen.generator.maximum(torch.tensor([1, 5]), 3)
        tensor([3, 5])
    """
    return _apply("max", torch.maximum, a, b)


def exp(x: Any) -> Any:
    """Return e to the power of a value.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.exp(torch.tensor(0.0))
        tensor(1.)
    """
    return _apply("exp", torch.exp, x)


def log(x: Any) -> Any:
    """Return the natural logarithm of a value.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.log(torch.tensor(1.0))
        tensor(0.)
    """
    return _apply("log", torch.log, x)


def sqrt(x: Any) -> Any:
    """Return the square root of a value.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.sqrt(torch.tensor(4.0))
        tensor(2.)
    """
    return _apply("sqrt", torch.sqrt, x)


def tanh(x: Any) -> Any:
    """Return the hyperbolic tangent of a value.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.tanh(torch.tensor(0.0))
        tensor(0.)
    """
    return _apply("tanh", torch.tanh, x)


def erf(x: Any) -> Any:
    """Return the error function of a value.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.erf(torch.tensor(0.0))
        tensor(0.)
    """
    return _apply("erf", torch.erf, x)


def sigmoid(x: Any) -> Any:
    """Return the logistic function of a value, `1 / (1 + exp(-x))`.

    Args:
        x: A traced value, a tensor or a number.

    Returns:
        A float, or a tensor of floats.

    Raises:
        ArgumentError: The argument is none of these.

    Examples:
        >>> cutegen.generator.sigmoid(torch.tensor(0.0))
        tensor(0.5000)
    """
    return _apply("sigmoid", torch.sigmoid, x)
