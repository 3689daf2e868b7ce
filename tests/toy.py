"""A kernel that compiles in an instant, and a compiler that keeps count, for the cache's tests."""

import os
import time
from pathlib import Path

from cutegen.runtime import cache, compiler
from cutegen.runtime.artifact import Source

TARGET = compiler.Target("sm_90a", (12, 4))


def source(folder):
    folder = Path(folder)
    if not (folder / "outer.cuh").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "inner.cuh").write_text("constexpr int kValue = 1;\n")
        (folder / "outer.cuh").write_text('#include "inner.cuh"\n')
    text = '#include "outer.cuh"\nextern "C" __global__ void toy(int* out) { *out = kValue; }\n'
    return Source("toy", text, "", folder, 0)


class Counting(compiler.Nvrtc):
    """Appends a line to TOY_LOG for each compile, which takes TOY_SECONDS longer."""

    def _run(self, *arguments):
        with open(os.environ["TOY_LOG"], "a") as log:
            log.write("compile\n")
        time.sleep(float(os.environ.get("TOY_SECONDS", 0)))
        return super()._run(*arguments)


def get(folder):
    return cache.get(Counting.find(), source(folder), TARGET)
