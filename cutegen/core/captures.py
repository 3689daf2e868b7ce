"""Finding the Python values that a function captures, to tell whether its trace still holds."""

import dis
import enum
import functools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# Reads a place that the function depends on, and what that place held when it was traced.
Watch = tuple[Callable[[], Any], Any]

_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, enum.Enum)
_LIBRARIES = ("builtins", "math", "operator", "_operator", "functools", "numpy", "torch", "cutegen")


class _MutableError(Exception):
    """A value may change without an assignment that a watch could see."""


def watches(function: Any) -> list[Watch] | None:
    """Return all the places that decide what a function computes, or None if they are unknown."""
    try:
        return list(_of_value(function, set()))
    except (_MutableError, ValueError):  # the latter is for a cell that is still empty
        return None


def hold(found: list[Watch]) -> bool:
    return all(read() is value for read, value in found)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _of_value(value: Any, seen: set[int]) -> Iterator[Watch]:
    if isinstance(value, _IMMUTABLE) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, tuple):
        for each in value:
            yield from _of_value(each, seen)
    elif isinstance(value, FunctionType):
        for read in _places(value):
            yield read, read()
            if read() is not value.__kwdefaults__:  # its entries are places of their own
                yield from _of_value(read(), seen)
    elif isinstance(value, functools.partial):
        yield from _of_value((value.func, value.args), seen)
        for name, each in value.keywords.items():
            yield functools.partial(value.keywords.get, name), each
            yield from _of_value(each, seen)
    elif _is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
        yield from _of_value(value.__wrapped__, seen)
    elif not _is_constant_of_library(value):
        raise _MutableError


def _is_constant_of_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, BuiltinFunctionType | type):
        return _is_library(value.__module__)
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _places(function: FunctionType) -> Iterator[Callable[[], Any]]:
    for cell in function.__closure__ or ():
        yield functools.partial(getattr, cell, "cell_contents")
    if _is_library(function.__globals__.get("__name__")):
        return
    if vars(function).keys() - {"__wrapped__"}:
        raise _MutableError
    yield functools.partial(getattr, function, "__defaults__")
    yield functools.partial(getattr, function, "__kwdefaults__")
    for name in (defaults := function.__kwdefaults__ or {}):
        yield functools.partial(defaults.get, name)
    for name in dict.fromkeys(_global_names(function.__code__)):
        yield functools.partial(function.__globals__.get, name)


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and not _is_library(instruction.argval):
            raise _MutableError
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function or a comprehension
            yield from _global_names(constant)
