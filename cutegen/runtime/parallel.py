"""Filling the cache on every core.

NVRTC's front end holds a lock, so threads would take turns. Each compile gets a fresh process that
runs this module, which works whatever the parent's threads, CUDA state or main module.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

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
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        futures = [pool.submit(_compile, compiler, source, target) for source in sources]
        for future in as_completed(futures):
            future.result()
            on_done()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(compiler: Compiler, source: Source, target: Target) -> Binary:
    if binary := cache.lookup(compiler, source, target):
        return binary
    worker = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((compiler, source, target)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if worker.returncode:
        raise CompileError(
            f"the process compiling {source.name} ended with status {worker.returncode}:\n"
            + worker.stderr.decode(errors="replace")
        )
    result: Binary | CutegenError = pickle.loads(worker.stdout)
    if isinstance(result, CutegenError):
        raise result
    return result


def _work() -> None:
    result: Binary | CutegenError
    try:
        result = cache.get(*pickle.load(sys.stdin.buffer))
    except CutegenError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _work()
