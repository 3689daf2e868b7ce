"""Source to PTX with NVRTC, and rewritten PTX to Hopper's machine code. Both results are cached."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

from blackwell import state
from cutegen._errors import CompileError
from cutegen.runtime import cache as kernel_cache
from cutegen.runtime import compiler, headers
from cutegen.runtime.artifact import Source


def _cached(key: str, suffix: str, make: Callable[[], bytes]) -> bytes:
    path = kernel_cache.directory() / "model" / (hashlib.sha256(key.encode()).hexdigest() + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(make())
        draft.replace(path)
    return path.read_bytes()


def to_ptx(name: str, cuda: str, flags: list[str]) -> bytes:
    program = nvrtc.nvrtcCreateProgram(cuda.encode(), f"{name}.cu".encode(), 0, [], [])[1]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])[0]:
            nvrtc.nvrtcGetProgramLog(
                program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            )
            raise CompileError(f"NVRTC could not compile {name}:\n{log.decode(errors='replace')}")
        nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
        return bytes(ptx).rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def model_ptx() -> str:
    """Return the PTX of the model's functions, without a module's opening directives."""
    cuda = '#include "barriers.cuh"\n#include "block_scaled.cuh"\n'
    flags = ["-std=c++17", "-arch=compute_90a", "-default-device", "-rdc=true"]
    flags += [f"-D{name}={value}" for name, value in state.MACROS.items()]
    texts = [path.read_text() for path in sorted(state.DEVICE_CODE.glob("*.cuh"))]
    key = repr((nvrtc.nvrtcVersion()[1:], flags, texts))
    ptx = _cached(key, ".ptx", lambda: to_ptx("model", cuda, [*flags, f"-I{state.DEVICE_CODE}"]))
    # Without .visible, ptxas drops the functions that a kernel does not call.
    return ptx.decode().partition(".address_size 64")[2].replace(".visible .func", ".func")


def kernel_ptx(source: Source, target: compiler.Target) -> str:
    """Return the PTX that cutegen compiles for the target, with the source line of each part."""
    found = compiler.Nvrtc.find()
    flags = [x.replace("=sm_", "=compute_") for x in found.flags(target) if "ptxas" not in x]
    flags += ["-lineinfo", *(f"-I{folder}" for folder in (source.include_dir, *found.include_dirs))]
    key = found.key(source, target)
    return _cached(key, ".ptx", lambda: to_ptx(source.name, source.cuda, flags)).decode()


def find_ptxas() -> Path | None:
    nvcc = headers.find_nvcc()
    return path if nvcc and (path := nvcc.with_name("ptxas")).exists() else None


def assemble(ptx: str) -> bytes:
    """Return a cubin for Hopper. Without ptxas, return the PTX, which the driver then compiles."""
    ptxas = find_ptxas()
    if ptxas is None:
        return ptx.encode() + b"\0"

    def run() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx)
            command = [ptxas, "-arch=sm_90a", "-O1", "kernel.ptx", "-o", "kernel.cubin"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(f"ptxas refused the rewritten PTX:\n{done.stderr[:2000]}")
            return Path(folder, "kernel.cubin").read_bytes()

    return _cached(ptx, ".cubin", run)
