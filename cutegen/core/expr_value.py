"""Computing a functor on the host, where its tensors' elements are unknown."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from cutegen.core.expr import Functor, Node
from cutegen.core.lowering import as_float32

_OPERATORS = "neg", "abs", "add", "sub", "mul", "floordiv", "mod", "xor"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_MATH = "exp", "log", "log2", "tanh", "erf", "sqrt", "sin", "cos", "floor", "ceil", "pow"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in (*_OPERATORS, *_COMPARISONS)},
    **{op: getattr(math, op) for op in _MATH},
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.truediv,
    "cast": lambda x: x,
    "min": lambda a, b: a if math.isnan(a) or a < b else b,
    "max": lambda a, b: a if math.isnan(a) or a > b else b,
    "invert": lambda x: not x if isinstance(x, bool) else ~x,
    "exp2": lambda x: 2.0**x,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
}
_TYPES: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": as_float32}


def value_at(
    functor: Functor, inputs: Mapping[str, Any], numbers: Mapping[str, Any]
) -> float | None:
    """Return the result for these inputs and numbers, or None if it cannot be known.

    An unknown value counts as finite, and an operation outside its domain gives NaN.
    """
    values: list[Any] = []
    for node in functor.nodes:
        try:
            value = _value(node, [values[x] for x in node.operands], inputs, numbers)
            values.append(None if value is None else _TYPES[node.type](value))
        except (ArithmeticError, ValueError):
            values.append(math.nan if node.type == "float" else None)
    result: float | None = values[-1]
    return result


def _value(
    node: Node, operands: list[Any], inputs: Mapping[str, Any], numbers: Mapping[str, Any]
) -> Any:
    op = node.op.removeprefix("fast_")
    if op == "const":
        return node.value
    if op in ("input", "number"):
        return (inputs if op == "input" else numbers)[node.value]
    if op == "where":
        condition, a, b = operands
        return (a if a == b else None) if condition is None else a if condition else b
    if None in operands:
        is_zero = (op == "mul" and 0 in operands) or (op == "div" and operands[0] == 0)
        return 0 if is_zero else None
    return _FUNCTIONS[op](*operands) if op in _FUNCTIONS else None
