"""Settings that steer the choice of kernels: process-wide, or local to a `with` block."""

import contextlib
import contextvars
import dis
import itertools
import os
import sys
import threading
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from cutegen import archs
from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int

LANGUAGES = ("cpp", "dsl")
NATIVE_VARIABLE = "CUTEGEN_NATIVE"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Settings(NamedTuple):
    arch: str | None = None
    batch_invariant: bool = False
    sm_count: int | None = None
    debug: bool = False
    largest_cluster: int | None = None  # set by the ops, on a stream of a green context
    language: str = "cpp"
    native: bool | None = None
    constant_weights: bool = False


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


_Changes = tuple[tuple[str, Any], ...]
_UNCHANGED: Any = _Unchanged()

_blocks: contextvars.ContextVar[tuple[_Changes, ...]] = contextvars.ContextVar("blocks", default=())


def current() -> Settings:
    if _process.withheld:
        _process.publish_own()
    blocks = _blocks.get()
    return _overlaid(_process.settings, blocks) if blocks else _process.settings


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", *_OFF)


def explicit_native(settings: Settings) -> bool | None:
    """Return the `native` setting, or else the variable's value, or None if neither is given."""
    text = os.environ.get(NATIVE_VARIABLE, "").strip().lower()
    if settings.native is not None or not text:
        return settings.native
    if text not in (*_ON, *_OFF):
        raise ArgumentError(f"{NATIVE_VARIABLE} is {text!r}; it must be 1, 0 or empty")
    return text in _ON


def override(
    *,
    arch: str | None = _UNCHANGED,
    batch_invariant: bool = _UNCHANGED,
    sm_count: int | None = _UNCHANGED,
    debug: bool = _UNCHANGED,
    language: str = _UNCHANGED,
    native: bool | None = _UNCHANGED,
    constant_weights: bool = _UNCHANGED,
) -> "_Override":
    """Return a context manager that changes settings for one thread or task, within its block.

    The call itself changes nothing. The result may be entered any number of times, and it also
    works as a function decorator. Settings that are left out keep their values.

    Args:
        arch: The target whose kernels and limits to use, such as "sm90". None follows the GPU.
        batch_invariant: Make a token's result independent of the rest of its batch, and of where a
            scheduler cuts its prompt. Small batches may be slower. It starts as False.
        sm_count: The most SMs that a GEMM or attention may occupy. None takes them all.
        debug: Use kernels in which a barrier wait of five seconds fails a device assertion that
            names the barrier. It starts as False.
        language: "cpp" for the CuTe C++ kernels, which it starts as, or "dsl" for the CuTe DSL
            ones. A GEMM or attention call that has no DSL kernel then raises UnsupportedError.
        native: True takes Blackwell's opt-in kernels for every call that they cover, and False
            never does. None, which it starts as, follows `CUTEGEN_NATIVE` if that is set, and
            otherwise takes those that passed `cutegen check` on the card and were faster there.
        constant_weights: Promise that no queued kernel writes the weights of a dense GEMM, a norm
            or a router. Kernels then load those while the previous kernel still runs. After
            writing a weight, synchronize the stream. It starts as False.

    Raises:
        ArgumentError: A setting has an illegal value.

    Examples:
        >>> with cutegen.override(batch_invariant=True, sm_count=100):
        ...     pass  # ops that are called here use these settings
    """
    changes = _checked(arch, batch_invariant, sm_count, debug, language, native, constant_weights)
    return _Override(changes)


def configure(
    *,
    arch: str | None = _UNCHANGED,
    batch_invariant: bool = _UNCHANGED,
    sm_count: int | None = _UNCHANGED,
    debug: bool = _UNCHANGED,
    language: str = _UNCHANGED,
    native: bool | None = _UNCHANGED,
    constant_weights: bool = _UNCHANGED,
) -> "_Override":
    """Change settings for the whole process. Settings that are left out keep their values.

    Every launch reads the settings afresh, so a CUDA graph keeps those that it was captured under.
    If the result is entered as a context manager, the call acts as `override` does instead.

    Args:
        arch: The target whose kernels and limits to use, such as "sm90". None follows the GPU.
        batch_invariant: Make a token's result independent of the rest of its batch, and of where a
            scheduler cuts its prompt. Small batches may be slower. It starts as False.
        sm_count: The most SMs that a GEMM or attention may occupy. None takes them all.
        debug: Use kernels in which a barrier wait of five seconds fails a device assertion that
            names the barrier. It starts as False.
        language: "cpp" for the CuTe C++ kernels, which it starts as, or "dsl" for the CuTe DSL
            ones. A GEMM or attention call that has no DSL kernel then raises UnsupportedError.
        native: True takes Blackwell's opt-in kernels for every call that they cover, and False
            never does. None, which it starts as, follows `CUTEGEN_NATIVE` if that is set, and
            otherwise takes those that passed `cutegen check` on the card and were faster there.
        constant_weights: Promise that no queued kernel writes the weights of a dense GEMM, a norm
            or a router. Kernels then load those while the previous kernel still runs. After
            writing a weight, synchronize the stream. It starts as False.

    Raises:
        ArgumentError: A setting has an illegal value.

    Examples:
        >>> _ = cutegen.configure(sm_count=None)
    """
    caller = sys._getframe().f_back
    withhold = caller is not None and _may_enter_result(caller.f_code, caller.f_lasti)
    changes = _checked(arch, batch_invariant, sm_count, debug, language, native, constant_weights)
    return _Configuration(changes, withhold)


def _checked(
    arch: Any,
    batch_invariant: Any,
    sm_count: Any,
    debug: Any,
    language: Any,
    native: Any,
    constant_weights: Any,
) -> _Changes:
    changes: dict[str, Any] = {}
    if arch is not _UNCHANGED:
        changes["arch"] = None if arch is None else archs.get(arch).name
    if sm_count is not _UNCHANGED:
        changes["sm_count"] = None if sm_count is None else as_int("sm_count", sm_count, minimum=1)
    flags = {
        "batch_invariant": batch_invariant,
        "debug": debug,
        "constant_weights": constant_weights,
    }
    for name, value in flags.items():
        if value is not _UNCHANGED:
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
            changes[name] = value
    if language is not _UNCHANGED:
        changes["language"] = checked_language("language", language)
    if native is not _UNCHANGED:
        if native is not None and not isinstance(native, bool):
            raise ArgumentTypeError(f"native is {native!r}; it must be True, False or None")
        changes["native"] = native
    return tuple(changes.items())


def checked_language(argument: str, value: object) -> str:
    if not isinstance(value, str) or value not in LANGUAGES:
        error = ArgumentError if isinstance(value, str) else ArgumentTypeError
        raise error(f"{argument} is {value!r}; it must be one of {', '.join(LANGUAGES)}")
    return value


class _Override(contextlib.ContextDecorator):
    def __init__(self, changes: _Changes) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        _blocks.set((*_blocks.get(), self._changes))

    def __exit__(self, *exception: object) -> None:
        _blocks.set(_blocks.get()[:-1])


class _Configuration(_Override):
    """The result of `configure`, which is a process-wide change unless it is entered."""

    def __init__(self, changes: _Changes, withhold: bool) -> None:
        super().__init__(changes)
        self._process = _process  # the module's names may be gone when this object is collected
        self._number = _process.open(changes, withhold)

    def __enter__(self) -> None:
        self._process.close(self._number, keep=False)
        super().__enter__()

    def __del__(self) -> None:
        self._process.close(self._number, keep=True)


class _ProcessSettings:
    """The process-wide settings, as the sum of the calls of `configure` in their order.

    A call is open while its result is alive and has not been entered. Entering it takes the call
    back, whatever other threads have done meanwhile. A call whose result is likely to be entered is
    also withheld, so that other threads never glimpse it. It is published once its result is
    dropped, or once its own thread reads the settings.
    """

    def __init__(self) -> None:
        self.settings = Settings()
        self.withheld: dict[int, int] = {}  # the calling thread, by the call's number
        self._open: dict[int, _Changes] = {}
        self._final: dict[str, tuple[int, Any]] = {}  # each setting's last call, and its value
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # the garbage collector may call `close` at any point

    def open(self, changes: _Changes, withhold: bool) -> int:
        with self._lock:
            number = next(self._numbers)
            if withhold:
                self.withheld[number] = threading.get_ident()
            self._open[number] = changes
            self._update()
        return number

    def close(self, number: int, keep: bool) -> None:
        with self._lock:
            for name, value in self._open.pop(number, ()):
                if keep and number > self._final.get(name, (-1, None))[0]:
                    self._final[name] = number, value
            self.withheld.pop(number, None)
            self._update()

    def publish_own(self) -> None:
        with self._lock:
            for number, thread in self.withheld.copy().items():
                if thread == threading.get_ident():
                    self.withheld.pop(number, None)
            self._update()

    def _update(self) -> None:
        calls = [(number, name, value) for name, (number, value) in self._final.copy().items()]
        for number, changes in self._open.copy().items():
            if number not in self.withheld:
                calls += [(number, name, value) for name, value in changes]
        self.settings = Settings(**{name: value for _, name, value in sorted(calls)})


_process = _ProcessSettings()


@lru_cache(maxsize=256)
def _may_enter_result(code: CodeType, call_offset: int) -> bool:
    """Return False if the caller discards or prints the call's result, or stores it unread.

    The REPL and `_ = configure(...)` keep a result alive, so dropping it cannot tell of these.
    """
    instructions = list(dis.get_instructions(code))
    following = next((x for x in instructions if x.offset > call_offset), None)
    if following is None or following.opname in ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1"):
        return False
    if following.opname in ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL"):
        # Python 3.13 has instructions that load two names.
        loaded = (x.argval for x in instructions if "LOAD" in x.opname)
        return any(following.argval in (x if isinstance(x, tuple) else (x,)) for x in loaded)
    return True


@lru_cache(maxsize=256)
def _overlaid(settings: Settings, blocks: tuple[_Changes, ...]) -> Settings:
    return settings._replace(**{name: value for block in blocks for name, value in block})
