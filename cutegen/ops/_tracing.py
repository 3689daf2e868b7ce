"""When a user's function is traced, and when an earlier trace of it still holds."""

import contextlib
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from cutegen._errors import ArgumentError
from cutegen.core import captures, tracer
from cutegen.core.expr import ACTIVATION, EPILOGUE, MASK_MOD, SCORE_MOD, Hook
from cutegen.core.lowering import lower
from cutegen.core.steps import located
from cutegen.ops import _library as library

# A function's text, and its parameters, each with its default or None.
Description = tuple[str, tuple[tuple[str, Any], ...]]

_HOOKS = {hook.name: hook for hook in (SCORE_MOD, MASK_MOD, EPILOGUE, ACTIVATION)}
_MOST_KEPT = 1024

# By a function's id and its hook. An entry holds the function, so that no other gets that id.
_kept: dict[tuple[int, str], tuple[Any, list[captures.Watch], Description]] = {}
# The plain functions in compiled graphs, by their text. A graph has a function's index after "#".
_compiled: dict[str, list[tuple[Callable[[], Any], str, Description]]] = {}


class TracedFunction:
    """A function that has been traced. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any], hook: Hook) -> None:
        self.__wrapped__ = function
        self.description = describe(function, hook)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self.__wrapped__!r}>"


def describe(function: Any, hook: Hook) -> Description:
    if isinstance(function, TracedFunction):
        return function.description
    id(function)  # makes Dynamo guard on the function itself, and not only on its code
    return _describe_plain(function, hook.name)


@library.constant_when_compiling
def _describe_plain(function: Any, hook_name: str) -> Description:
    """Trace a function, unless all that it captures is known to be as it was at its last trace."""
    key = id(function), hook_name
    if (known := _kept.get(key)) and captures.hold(known[1]):
        return known[2]
    hook = _HOOKS[hook_name]
    traced = tracer.trace(function, hook)
    if not traced.parameters:
        lower(traced, hook, {})  # its types are known, so their errors need not wait for a call
    description = traced.text, tuple(tracer.parameters_of(function, hook)[1].items())
    if (found := captures.watches(function)) is not None:
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[key] = function, found, description
    return description


def text_for_graph(function: Any, hook: Hook) -> str:
    """Return the text that a compiled graph holds. Dynamo does not guard on what a plain function
    captures, so its text gets a mark, by which `checked_text` finds it when the graph runs."""
    if isinstance(function, TracedFunction):
        return function.description[0]
    return _marked(function, hook.name)


@library.constant_when_compiling
def _marked(function: Any, hook_name: str) -> str:
    description = _describe_plain(function, hook_name)
    entries = _compiled.setdefault(text := description[0], [])
    entries.append((_reference(function), hook_name, description))
    return f"{text}#{len(entries) - 1}"


def _reference(function: Any) -> Callable[[], Any]:
    """Return a reference that keeps no object alive, since that may be a model with its weights."""
    if captures.watches(function) is None:
        with contextlib.suppress(TypeError):  # some objects have no weak references
            return (weakref.WeakMethod if isinstance(function, MethodType) else weakref.ref)(
                function
            )
    return lambda: function


def checked_text(marked: str) -> str:
    """Return a graph's text without its mark, if its function still computes that."""
    text, _, mark = marked.partition("#")
    if mark.isdecimal() and int(mark) < len(entries := _compiled.get(text, ())):
        reference, hook_name, description = entries[int(mark)]
        function = reference()
        if function is not None and _describe_plain(function, hook_name) != description:
            message = (
                f"a value that {hook_name} captures has changed since torch.compile traced it; "
                "make that value a keyword-only parameter, or call torch.compiler.reset()"
            )
            raise ArgumentError(located(tracer.definition_of(function), message))
    return text
