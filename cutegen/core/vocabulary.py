"""torch's elementwise functions and methods, in terms of the tracer's operations.

torch calls a traced value's `__torch_function__`, and the function's name is looked up here, so
this file needs no torch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutegen._errors import ArgumentError

Add = Callable[..., Any]  # records an operation, given its name, its operands and its `value`


class TypeOf(NamedTuple):
    """A traced value's `dtype`, which is not known until the call."""

    value: Any


def _same(ops: str) -> dict[str, str]:
    return {op: op for op in ops.split()}


_UNARY = {
    **_same("neg abs exp exp2 log log2 tanh erf sigmoid sqrt rsqrt sin cos floor ceil"),
    "negative": "neg",
    "absolute": "abs",
    "bitwise_not": "invert",
}
_BINARY = {
    **_same("add sub mul pow lt le gt ge eq ne"),
    "minimum": "min",
    "maximum": "max",
    "remainder": "mod",
    "floor_divide": "floordiv",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "shr",
}
_TYPES = {"bool": "bool", "int32": "int", "int64": "int", "float32": "float", "float64": "float"}


def _to(add: Add, x: Any, dtype: Any) -> Any:
    if isinstance(dtype, TypeOf):
        return add("cast_like", x, dtype.value)
    if (name := _TYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ArgumentError(f"a value is cast to {dtype}; a function has bool, int32 and float32")
    return add("cast", x, value=name)


def _full(add: Add, like: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(add, fill_value, TypeOf(like) if dtype is None else dtype)


def _new_full(add: Add, like: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if tuple(size):
        raise ArgumentError(f"a tensor of shape {list(size)} is made; a value is one number")
    return _full(add, like, fill_value, **options)


def _clamp(add: Add, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else add("max", x, min)
    return x if max is None else add("min", x, max)


def _extreme(op: str, add: Add, x: Any, other: Any) -> Any:
    if isinstance(other, int):
        raise ArgumentError(f"torch's {op} takes a number as a dimension; write clamp or {op}imum")
    return add(op, x, other)


def _div(add: Add, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor"):
        raise ArgumentError(f"rounding_mode is {rounding_mode!r}; it must be None or 'floor'")
    return add("floordiv" if rounding_mode else "div", a, b)


def _gelu(add: Add, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * add("sigmoid", math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    if approximate != "none":
        raise ArgumentError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return 0.5 * x * (1 + add("erf", x * math.sqrt(0.5)))


def _logical(op: str) -> Callable[..., Any]:
    return lambda add, *operands: add(op, *(add("cast", x, value="bool") for x in operands))


def _leaky_relu(add: Add, x: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return add("where", x < 0, x * negative_slope, x)


def _softplus(add: Add, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    return add("where", x * beta > threshold, x, add("log", 1 + add("exp", x * beta)) / beta)


_COMPOUND: dict[str, Callable[..., Any]] = {
    "where": lambda add, condition, input, other: add("where", condition, input, other),
    "masked_fill": lambda add, x, mask, value: add("where", mask, _full(add, x, value), x),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda add, x, min: _clamp(add, x, min=min),
    "clamp_max": lambda add, x, max: _clamp(add, x, max=max),
    "div": _div,
    "divide": _div,
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "square": lambda add, x: x * x,
    "reciprocal": lambda add, x: 1 / x,
    "sign": lambda add, x: add("cast_like", (x > 0).int() - (x < 0).int(), x),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "logical_not": _logical("invert"),
    "relu": lambda add, x, inplace=False: add("max", x, 0),
    "silu": lambda add, x, inplace=False: x * add("sigmoid", x),
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "to": _to,
    "type_as": lambda add, x, other: add("cast_like", x, other),
    "float": partial(_to, dtype="float32"),
    "double": partial(_to, dtype="float64"),
    "int": partial(_to, dtype="int32"),
    "long": partial(_to, dtype="int64"),
    "bool": partial(_to, dtype="bool"),
    "full_like": _full,
    "zeros_like": partial(_full, fill_value=0),
    "ones_like": partial(_full, fill_value=1),
    "new_full": _new_full,
    "new_zeros": partial(_new_full, fill_value=0),
    "new_ones": partial(_new_full, fill_value=1),
}


def find(name: str, add: Add) -> Callable[..., Any]:
    """Return the function or method of this name."""
    if name in _UNARY:
        return lambda input: add(_UNARY[name], input)
    if name in _BINARY:
        return lambda input, other: add(_BINARY[name], input, other)
    if name in _COMPOUND:
        return partial(_COMPOUND[name], add)
    known = ", ".join(sorted([*_UNARY, *_BINARY, *_COMPOUND]))
    raise ArgumentError(f"{name} is not among the elementwise functions, which are {known}")
