"""Tracing a user's function: it runs once, on values that record what is done with them."""

import functools
import inspect
import numbers
import re
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.core import vocabulary
from cutegen.core.expr import Functor, Hook, Kind
from cutegen.core.lowering import lower, require_form
from cutegen.core.steps import Function, Origin, Step, is_c_name, located, reachable

_MOST_STEPS = 2048
_BRANCH = (
    "Python needs the truth of a traced value here, which differs from element to element. Write "
    "where(condition, a, b) for `if`; &, | and ~ for `and`, `or` and `not`, with each comparison "
    "in parentheses; (a < b) & (b < c) for a < b < c; and minimum or maximum for min or max"
)
_NUMBER = (
    "Python needs a number here, but a traced value has none. Write cutegen.generator.exp or "
    "torch.exp for math.exp, and so on; x.float() or x.int() for float(x) or int(x); and index a "
    "tensor, given as a keyword-only parameter, in place of a list"
)
_CAPTURED = (
    "the function uses a tensor that is not one of its parameters. Add a keyword-only parameter, "
    "as in `def f(..., *, table)`, and give it in mod_args, epilogue_args or activation_args. "
    "Write a constant as a Python number"
)


class Recording:
    """The steps of one run of a function."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.origins: list[Origin | None] = []
        self._known: dict[str, int] = {}

    def add(self, op: str, *operands: Any, value: Any = None) -> "Value":
        step = Step(op, tuple(map(self.index_of, operands)), value)
        index = self._known.setdefault(repr(step), len(self.steps))  # 1 and 1.0 must differ
        if index == len(self.steps):
            if index == _MOST_STEPS:
                raise ArgumentError(f"the function has more than {_MOST_STEPS} operations")
            self.steps.append(step)
            self.origins.append(_users_line(traceback.walk_stack(inspect.currentframe())))
        return Value(self, index)

    def index_of(self, operand: Any) -> int:
        if isinstance(operand, Value):
            if operand._recording is not self:
                raise ArgumentError("the function uses a value that was kept from another trace")
            return operand._index
        if isinstance(operand, numbers.Real):
            plain: Any = int if isinstance(operand, numbers.Integral) else float
            constant = operand if isinstance(operand, bool) else plain(operand)
            return self.add("const", value=constant)._index
        if hasattr(operand, "shape"):
            raise ArgumentError(_CAPTURED)
        raise ArgumentError(
            f"{operand!r} is used as a value; it must be a number or a traced value"
        )


def apply(op: str, *operands: Any, value: Any = None) -> Any:
    """Record an operation on operands of which at least one is traced."""
    recording = next(x._recording for x in operands if isinstance(x, Value))
    return recording.add(op, *operands, value=value)


def _unary(op: str) -> Any:
    return lambda a: apply(op, a)


def _binary(op: str) -> tuple[Any, Any]:
    """Return an operator's method and its reflected method."""
    return lambda a, b: apply(op, a, b), lambda a, b: apply(op, b, a)


def _refusing(message: str) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise ArgumentError(message)

    return refuse


class Value:
    """One element, or a parameter. It has a tensor's operators and its elementwise methods."""

    __slots__ = ("_index", "_recording")
    __array_ufunc__ = None  # NumPy's scalars then leave an operation to this class
    device = None

    def __init__(self, recording: Recording, index: int) -> None:
        self._recording, self._index = recording, index

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod")
    __pow__, __rpow__ = _binary("pow")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("shr")
    __lt__, __le__, __gt__, __ge__ = (_binary(op)[0] for op in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _binary("eq")[0], _binary("ne")[0]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("invert")

    __bool__ = _refusing(_BRANCH)
    __float__ = __int__ = __index__ = __round__ = __trunc__ = __hash__ = _refusing(_NUMBER)
    __iter__ = _refusing("a traced value cannot be looped over or unpacked; index it")
    __len__ = _refusing("len() must give a Python number; write table.shape[0] for len(table)")
    __setitem__ = _refusing("the function writes to a tensor; it may only load from them")

    def __pos__(self) -> "Value":
        return self

    def __getitem__(self, key: Any) -> "Value":
        """Load an element. `table[i][j]` extends the load `table[i]`, which then goes unused."""
        step, indices = self._load(), key if isinstance(key, tuple) else (key,)
        if any(x is None or x is ... or isinstance(x, slice) for x in indices):
            raise ArgumentError("a load reads one element; give one integer for each dimension")
        earlier = (Value(self._recording, x) for x in step.operands)
        return self._recording.add("load", *earlier, *indices, value=step.value)

    def _load(self) -> Step:
        step = self._recording.steps[self._index]
        if step.op != "load":
            raise ArgumentError(
                "this value is one number; only a keyword-only parameter is a tensor"
            )
        return step

    def size(self, dim: int) -> "Value":
        step = self._load()
        dim = int(dim) + (len(step.operands) if dim >= 0 else 0)
        return self._recording.add("size", value=[step.value, dim])

    @property
    def shape(self) -> "_Shape":
        return _Shape(self)

    @property
    def dtype(self) -> vocabulary.TypeOf:
        return vocabulary.TypeOf(self)

    def where(self, condition: Any, other: Any) -> "Value":
        return self._recording.add("where", condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(vocabulary.find(name, self._recording.add), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "Value":
        given = [*args, *(kwargs or {}).values()]
        if any(not isinstance(x, Value) and hasattr(x, "shape") for x in given):
            raise ArgumentError(_CAPTURED)
        traced = next((x for x in given if isinstance(x, Value)), None)
        name = function.__name__
        found = vocabulary.find(name, traced._recording.add if traced is not None else apply)
        result: Value = found(*args, **(kwargs or {}))
        return result


class _Shape:
    def __init__(self, tensor: Value) -> None:
        self._tensor = tensor

    def __getitem__(self, dim: int) -> Value:
        return self._tensor.size(dim)

    __iter__ = _refusing("a shape cannot be unpacked; write table.shape[0], and so on")


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> Origin | None:
    """Return the first of these frames that belongs to neither cutegen nor torch."""
    for frame, line in frames:
        if frame.f_code is trace.__code__:
            break
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("cutegen", "torch"):
            return frame.f_code.co_filename, line
    return None


def parameters_of(function: Callable[..., Any], hook: Hook) -> tuple[int, dict[str, Any]]:
    """Return a function's number of inputs, and its parameters with their defaults or None.

    A positional parameter with a default, a keyword that `functools.partial` fixes and one whose
    default is no number keep their Python values.
    """
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:  # one of torch's own, such as gelu
        return min(hook.forms), {}
    positional = [x for x in declared if x.kind <= x.POSITIONAL_OR_KEYWORD]
    inputs = sum(x.default is x.empty for x in positional)
    if any(x.kind == x.VAR_POSITIONAL for x in declared):
        inputs = min((count for count in hook.forms if count >= inputs), default=inputs)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters: dict[str, Any] = {}
    for x in declared:
        if x.kind == x.KEYWORD_ONLY and x.name not in fixed:
            if isinstance(x.default, int | float):
                parameters[x.name] = x.default
            elif x.default is x.empty or x.default is None or hasattr(x.default, "shape"):
                parameters[x.name] = None
    return inputs, parameters


def definition_of(function: Any) -> Origin | None:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def trace(function: Callable[..., Any], hook: Hook) -> Function:
    """Run a function on traced values. An error names the line of it that cannot be traced."""
    if not callable(function):
        raise ArgumentTypeError(f"{hook.name} is {function!r}; it must be a function")
    definition = definition_of(function)
    inputs, parameters = parameters_of(function, hook)
    require_form(hook, inputs, definition)
    recording = Recording()
    try:
        for name in parameters:
            sized = re.fullmatch(r"(.+)_size[0-9]+", name)  # the name of a tensor's size
            if not is_c_name(name) or (sized and sized[1] in parameters):
                raise ArgumentError(f"the parameter {name} cannot name a C++ argument; rename it")
        result = function(
            *(recording.add("input", value=index) for index in range(inputs)),
            **{name: recording.add("load", value=name) for name in parameters},
        )
        if result is None or isinstance(result, tuple | list):
            raise ArgumentError("the function must return one value")
        kept = reachable(recording.steps, recording.index_of(result))
    except Exception as error:
        origin = _users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        reason = error if isinstance(error, ArgumentError) else f"{type(error).__name__}: {error}"
        message = f"{hook.name} cannot be traced: {reason}"
        raise ArgumentError(located(origin or definition, message)) from error
    origins = tuple(recording.origins[index] or definition for index in kept)
    return Function(inputs, tuple(parameters), tuple(kept.values()), origins, definition)


def functor(function: Callable[..., Any], hook: Hook, /, **kinds: Kind) -> Functor:
    """Trace a function and give it types, as an op does for arguments of these kinds."""
    return lower(trace(function, hook), hook, kinds)
