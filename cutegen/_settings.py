"""Settings that steer the choice of kernels: process-wide, or local to a `with` block."""

import contextvars
import dis
import os
import sys
import threading
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from cutegen import archs
from cutegen._errors import ArgumentTypeError
from cutegen._numbers import as_int


class Settings(NamedTuple):
    arch: str | None = None
    batch_invariant: bool = False
    sm_count: int | None = None
    debug: bool = False


_Changes = tuple[tuple[str, Any], ...]
_KEEP: Any = object()

_process = Settings()
_process_lock = threading.Lock()
_blocks: contextvars.ContextVar[tuple[_Changes, ...]] = contextvars.ContextVar("blocks", default=())


def current() -> Settings:
    blocks = _blocks.get()
    return _overlaid(_process, blocks) if blocks else _process


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def configure(
    *,
    arch: str | None = _KEEP,
    batch_invariant: bool = _KEEP,
    sm_count: int | None = _KEEP,
    debug: bool = _KEEP,
) -> "_Scope":
    """Change how kernels are chosen. Settings that are left out keep their values.

    A plain call holds for the whole process. In a `with` statement it holds for that block, in
    that thread or task alone. Every launch reads the settings afresh, so a CUDA graph keeps those
    that it was captured under.

    Args:
        arch: Whose kernels and limits to use, such as "sm90". None follows the GPU.
        batch_invariant: Make a token's result independent of the rest of its batch.
        sm_count: The most SMs that a GEMM or attention may occupy. None takes them all.
        debug: Use kernels whose barrier waits time out and name the barrier.
    """
    changes: dict[str, Any] = {}
    if arch is not _KEEP:
        changes["arch"] = None if arch is None else archs.get(arch).name
    if sm_count is not _KEEP:
        changes["sm_count"] = None if sm_count is None else as_int("sm_count", sm_count, minimum=1)
    for name, value in (("batch_invariant", batch_invariant), ("debug", debug)):
        if value is not _KEEP:
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
            changes[name] = value
    return _Scope(changes, process_wide=not _enters_next(sys._getframe(1)))


class _Scope:
    def __init__(self, changes: dict[str, Any], process_wide: bool) -> None:
        self._changes: _Changes = tuple(changes.items())
        self._replaced = _update_process(changes) if process_wide else {}

    def __enter__(self) -> None:
        # A scope that is entered later than its call, as by ExitStack, was taken for a plain call.
        _update_process(self._replaced)
        self._replaced = {}
        _blocks.set((*_blocks.get(), self._changes))

    def __exit__(self, *exception: object) -> None:
        _blocks.set(_blocks.get()[:-1])


def _update_process(changes: dict[str, Any]) -> dict[str, Any]:
    """Apply the changes and return the values that they replaced."""
    global _process
    with _process_lock:
        replaced = {name: getattr(_process, name) for name in changes}
        _process = _process._replace(**changes)
    return replaced


def _enters_next(caller: FrameType) -> bool:
    """Whether the caller is a `with` statement, whose settings other threads must never glimpse."""
    following = (dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    opcode = next((name for name in following if name not in ("CACHE", "COPY")), None)
    return opcode in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")


@lru_cache(maxsize=256)
def _overlaid(settings: Settings, blocks: tuple[_Changes, ...]) -> Settings:
    return settings._replace(**{name: value for block in blocks for name, value in block})
