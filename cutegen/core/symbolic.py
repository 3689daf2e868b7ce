"""Symbolic sizes, so that one plan serves every token count that takes the same kernels.

A plan is ordinary Python that runs once, on symbols that stand for a call's sizes, strides,
addresses and scalars. A symbol knows its value in that call, and the trace records the Python
that computes it in any other. Whenever the plan branches on a symbol, the trace records a guard.
The plan then holds for every call that passes the same guards.

Plans annotate symbols as `int`, and work on plain numbers too. `int(symbol)` pins a symbol to its
value. So do `range` and indexing, and the built-in `min` and `max` add a guard. Use `minimum` and
`maximum` for a value that merely goes to a kernel.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Statement(NamedTuple):
    """A guard, or with `target` an assignment that later expressions refer to."""

    code: str
    target: str | None = None


class Trace:
    """The guards and assignments that one run of a plan depended on, in their order."""

    def __init__(self) -> None:
        self.statements: dict[Statement, None] = {}
        self.objects: dict[str, Any] = {}  # that the statements name
        self.pinned: dict[str, Any] = {}  # the expressions whose values the guards fix
        self._names: dict[str, str] = {}  # of the expressions that have been assigned

    def symbol(self, code: str, value: Any) -> Any:
        return Symbol(self, code, value)

    def guard(self, code: str) -> None:
        self.statements[Statement(code)] = None

    def call(self, function: Any, *arguments: Any) -> str:
        """Record a call, and return the name of its result. An object may lend only one method."""
        name = f"_function_{id(getattr(function, '__self__', function))}"
        self.objects[name] = function
        return self.assign(f"{name}({', '.join(map(code_of, arguments))})")

    def assign(self, code: str) -> str:
        """Return the name of an expression's value, which each call computes only once."""
        if code not in self._names:
            self._names[code] = target = f"_value_{len(self.statements)}"
            self.statements[Statement(code, target)] = None
        return self._names[code]


def value_of(number: Any) -> Any:
    """Return a number's value in the call that is being traced, without a guard."""
    return number.value if isinstance(number, Symbol) else number


def code_of(value: Any) -> str:
    """Return the Python expression for a number, or for a tuple of numbers."""
    if isinstance(value, tuple):
        return f"({''.join(f'{code_of(each)}, ' for each in value)})"
    value = _folded(value)
    return value.code if isinstance(value, Symbol) else repr(value)


def pin(size: int) -> None:
    """Guard that a size keeps its value, so that later expressions hold a constant in its place."""
    int(size)


def minimum(left: int, right: int) -> int:
    smaller: int = _apply(min, "({0} if {0} < {1} else {1})", left, right)
    return smaller


def maximum(left: int, right: int) -> int:
    larger: int = _apply(max, "({0} if {0} > {1} else {1})", left, right)
    return larger


def _folded(number: Any) -> Any:
    if isinstance(number, Symbol):
        return number.trace.pinned.get(number.code, number)
    return number


def _apply(function: Callable[..., Any], pattern: str, *operands: Any) -> Any:
    operands = tuple(map(_folded, operands))
    value = function(*map(value_of, operands))
    symbol = next((each for each in operands if isinstance(each, Symbol)), None)
    if symbol is None:
        return value
    code = pattern.format(*map(code_of, operands))
    # A comparison stays in its guard, since it may hold a constant in which two plans differ.
    return Symbol(symbol.trace, code if type(value) is bool else symbol.trace.assign(code), value)


def _binary(function: Callable[..., Any], sign: str, identity: int | None = None) -> Any:
    """Return an operator's method and its reflected method."""

    def apply(left: Any, right: Any) -> Any:
        if not isinstance(left, Symbol | int | float) or not isinstance(
            right, Symbol | int | float
        ):
            return NotImplemented
        if isinstance(right, int) and right == identity:
            return _folded(left)
        return _apply(function, f"({{}} {sign} {{}})", left, right)

    def reflected(right: Any, left: Any) -> Any:
        return apply(right, left) if sign in "+*|" else apply(left, right)

    return apply, reflected


class Symbol:
    """A number that may differ between the calls that share a plan."""

    __slots__ = ("_equates", "code", "trace", "value")
    __hash__ = None  # type: ignore[assignment]  # a cache must never keep a symbol

    def __init__(self, trace: Trace, code: str, value: Any) -> None:
        self.trace, self.code, self.value = trace, code, value
        self._equates: tuple[str, int] | None = None

    __add__, __radd__ = _binary(operator.add, "+", identity=0)
    __sub__, __rsub__ = _binary(operator.sub, "-", identity=0)
    __mul__, __rmul__ = _binary(operator.mul, "*", identity=1)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, "//", identity=1)
    __truediv__, __rtruediv__ = _binary(operator.truediv, "/")
    __mod__, __rmod__ = _binary(operator.mod, "%")
    __and__, __rand__ = _binary(operator.and_, "&")
    __or__, __ror__ = _binary(operator.or_, "|", identity=0)
    __lt__, __le__ = _binary(operator.lt, "<")[0], _binary(operator.le, "<=")[0]
    __gt__, __ge__ = _binary(operator.gt, ">")[0], _binary(operator.ge, ">=")[0]

    def __eq__(self, other: Any) -> Any:
        return self._compare(operator.eq, "==", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare(operator.ne, "!=", other)

    def _compare(self, function: Callable[..., Any], sign: str, other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        result = _apply(function, f"({{}} {sign} {{}})", self, other)
        if isinstance(result, Symbol) and self.value == value_of(other):
            # Once a guard says that a symbol equals a constant, later guards can use the constant.
            for symbol, constant in ((self, other), (other, self)):
                are_whole = type(value_of(symbol)) is type(_folded(constant)) is int
                if are_whole and isinstance(symbol, Symbol):
                    result._equates = symbol.code, value_of(constant)
        return result

    def __neg__(self) -> Any:
        return _apply(operator.neg, "(-{})", self)

    def __abs__(self) -> Any:
        return _apply(abs, "abs({})", self)

    def __bool__(self) -> bool:
        if self.code not in self.trace.pinned:
            self.trace.guard(self.code if self.value else f"not {self.code}")
            if self._equates:
                self.trace.pinned[self._equates[0]] = self._equates[1]
        return bool(self.value)

    def __int__(self) -> int:
        whole = self if type(self.value) is int else _apply(int, "int({})", self)
        bool(whole == int(self.value))
        return int(self.value)

    __index__ = __int__

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)
