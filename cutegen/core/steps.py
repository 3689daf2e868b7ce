"""A traced function before it has types: its steps, and their canonical text."""

import json
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from cutegen._errors import ArgumentError

Origin = tuple[str, int]  # a file and a line


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()  # the indices of earlier steps
    value: Any = None


@dataclass(frozen=True, eq=False)
class Function:
    """What a function computes. Its name, and those of its positional parameters, do not count."""

    inputs: int  # the number of its positional parameters
    parameters: tuple[str, ...]  # the keyword-only ones
    steps: tuple[Step, ...]  # the last is the result
    origins: tuple[Origin | None, ...] = field(default=(), repr=False)  # of each step, for errors
    definition: Origin | None = field(default=None, repr=False)

    @cached_property
    def text(self) -> str:
        """The form in which the function passes through a torch op."""
        text = json.dumps([self.inputs, self.parameters, self.steps], separators=(",", ":"))
        if self.origins:
            _traced[text] = self
        return text


_traced: dict[str, Function] = {}  # the latest with each text, which knows its lines


def is_text(value: object) -> bool:
    """Whether a value looks like a function's text, and not like a name."""
    return isinstance(value, str) and value.startswith("[")


def parse(text: str) -> Function:
    """Undo `Function.text`. The text may come from a graph that another process exported."""
    if text in _traced:
        return _traced[text]
    try:
        inputs, parameters, listed = json.loads(text)
        steps = tuple(Step(op, tuple(operands), value) for op, operands, value in listed)
        is_ordered = all(0 <= x < index for index, step in enumerate(steps) for x in step.operands)
        if steps and is_ordered and all(map(is_c_name, parameters)):
            return Function(int(inputs), tuple(parameters), steps)
    except (ValueError, TypeError, AttributeError):
        pass
    raise ArgumentError(f"{text!r} is not the text of a function that cutegen has traced")


def is_c_name(name: str) -> bool:
    return name.isidentifier() and name.isascii()


def located(origin: Origin | None, message: str) -> str:
    """Put a file and a line before a message, and that line's source after it."""
    if origin is None:
        return message
    source = linecache.getline(*origin).strip()
    return f"{origin[0]}:{origin[1]}: {message}" + (f"\n    {source}" if source else "")


S = TypeVar("S", bound=Any)


def reachable(steps: Sequence[S], result: int) -> dict[int, S]:
    """Return the steps or nodes that `result` needs, renumbered, by their old indices."""
    needed = {result}
    for index in range(result, -1, -1):
        if index in needed:
            needed.update(steps[index].operands)
    places = {old: new for new, old in enumerate(sorted(needed))}
    return {
        old: steps[old]._replace(operands=tuple(places[x] for x in steps[old].operands))
        for old in places
    }
