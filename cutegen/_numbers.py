"""Integer helpers."""

import operator
from typing import Any

from cutegen._errors import ArgumentError, ArgumentTypeError

INT32_MAX = 2**31 - 1


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def as_int(name: str, value: Any, minimum: int | None = None) -> int:
    """Turn any integer (NumPy's, a 0-d tensor) into a plain int, so that equal sizes hash alike."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = int(operator.index(value))
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer") from None
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} is {number}; it must be at least {minimum}")
    return number
