"""The subprocess that uses the GPU, so that a hang, a trap or a crash costs only one job.

A process takes seconds to start, so it serves one task after another. After any failure it is
replaced, since a faulty kernel may have left its CUDA context or its memory damaged.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from cutegen.jit import tuning

# The parent's whole path is copied, so that the working directory cannot supply another cutegen.
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(int(sys.argv[1]))"
_START_SECONDS = 300  # importing torch from a network drive can take minutes
_EXIT_SECONDS = 10
_MOST_LINES, _MOST_LOG_BYTES, _MOST_CHARACTERS = 4, 1 << 16, 400

T = TypeVar("T")


class TaskError(Exception):
    """A task raised, took too long or ended its process. The message says which."""


class Worker:
    """Runs functions in a subprocess, each within `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, or raise TaskError with what the process printed."""
        try:
            if self._process is None:
                self._start()
                self._ask(_START_SECONDS, _ready, function)
            self._log.truncate(0)
            result: T = self._ask(self._timeout, function, *arguments)
        except TaskError as error:
            lines = [*str(error).splitlines()[:1], *self._printed()]
            self.close()
            raise TaskError("\n".join(line[:_MOST_CHARACTERS] for line in lines)) from None
        return result

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # the driver may hold on to it
                process.wait(_EXIT_SECONDS)
            self._connection.close()
            self._log.close()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (see `close`)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, tuning.VARIABLE: "off"},
            )

    def _ask(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._connection.send((seconds, function, arguments))
            if not self._connection.poll(seconds):
                raise TaskError(f"hang: no answer within {seconds:g} s")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise TaskError(f"crash: the process {self._ending()}") from None
        if error:
            raise TaskError(error)
        return result

    def _ending(self) -> str:
        assert self._process is not None
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status < 0:
            return f"got signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def _printed(self) -> list[str]:
        """Return the task's last distinct lines. Every thread of a kernel may print the same."""
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _MOST_LOG_BYTES, 0))
        lines = filter(None, map(str.strip, self._log.read().decode(errors="replace").splitlines()))
        distinct = {"".join(c for c in line if not c.isdigit()): line for line in lines}
        return list(distinct.values())[-_MOST_LINES:]


def _ready(function: Callable[..., Any]) -> None:
    """Do nothing. Receiving the argument has imported its module, outside any task's time."""


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            seconds, function, arguments = connection.recv()
        except EOFError:
            return
        signal.alarm(math.ceil(seconds) + _EXIT_SECONDS)  # ends a hang that outlives the parent
        answer: tuple[Any, str | None]
        try:
            answer = function(*arguments), None
        except Exception as error:
            answer = None, f"{type(error).__name__}: {error}"
        signal.alarm(0)
        connection.send(answer)
