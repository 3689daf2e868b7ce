"""Filling the cache on every core.

NVRTC's front end holds a lock, so threads would take turns. Each core gets a fresh process that
runs this module, which works whatever the parent's threads, CUDA state or main module.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cutegen._errors import CompileError, CutegenError
from cutegen.runtime import cache
from cutegen.runtime.artifact import Binary, Source
from cutegen.runtime.compiler import Compiler, Target


def compile_all(
    compiler: Compiler,
    sources: Sequence[Source],
    target: Target,
    jobs: int | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> list[Binary]:
    done: dict[Source, Binary] = {}
    for source in sources:
        if binary := cache.lookup(compiler, source, target):
            done[source] = binary
            on_done()
    waiting = deque(source for source in sources if source not in done)
    jobs = min(jobs or len(os.sched_getaffinity(0)), len(waiting))
    precompiles = len(waiting) > jobs

    def drain() -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="cutegen-") as folder, _start(folder) as worker:
                _send(worker, (compiler, target, Path(folder) if precompiles else None))
                while source := _take(waiting):
                    done[source] = _compile(worker, source, folder)
                    on_done()
        finally:
            waiting.clear()

    with ThreadPoolExecutor(jobs or 1) as pool:
        try:
            for future in [pool.submit(drain) for _ in range(jobs)]:
                future.result()
        finally:
            waiting.clear()
    return [done[source] for source in sources]


def _take(waiting: deque[Source]) -> Source | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _start(folder: str) -> subprocess.Popen[bytes]:
    with Path(folder, "errors").open("wb") as errors:
        return subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )


def _send(worker: subprocess.Popen[bytes], message: object) -> None:
    assert worker.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
        pickle.dump(message, worker.stdin)
        worker.stdin.flush()


def _compile(worker: subprocess.Popen[bytes], source: Source, folder: str) -> Binary:
    assert worker.stdout is not None
    _send(worker, source)
    try:
        result: Binary | CutegenError = pickle.load(worker.stdout)
    except (EOFError, pickle.UnpicklingError):
        raise CompileError(
            f"the process compiling {source.name} ended with status {worker.wait()}:\n"
            + Path(folder, "errors").read_text(errors="replace")
        ) from None
    if isinstance(result, CutegenError):
        raise result
    return result


def _work() -> None:
    compiler, target, folder = pickle.load(sys.stdin.buffer)
    compiler = compiler.precompiling(folder) if folder else compiler
    while True:
        result: Binary | CutegenError
        try:
            result = cache.get(compiler, pickle.load(sys.stdin.buffer), target)
        except EOFError:
            return
        except CutegenError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _work()
