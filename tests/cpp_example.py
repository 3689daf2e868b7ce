"""Building the CMake project in examples/cpp, and the calls of the ops that it repeats."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from checkout import ROOT

import cutegen
from cutegen.runtime import headers

_E4M3, _F32, _BF16 = torch.float8_e4m3fn, torch.float32, torch.bfloat16
TENSORS = {  # as main.cpp saves them
    "a": ((200, 2048), _E4M3),
    "a_scale": ((200, 16), _F32),
    "b": ((1024, 2048), _E4M3),
    "b_scale": ((8, 16), _F32),
    "d": ((200, 1024), _BF16),
    **dict.fromkeys("qo", ((2, 300, 8, 128), _BF16)),
    **dict.fromkeys("kv", ((2, 300, 2, 128), _BF16)),
}

needs_toolkit = pytest.mark.skipif(
    headers.find_nvcc() is None or shutil.which("cmake") is None, reason="needs nvcc and cmake"
)


def calls(tensors):
    """Return each op's call, by the name of its result."""
    operands = (tensors[name] for name in ("a", "a_scale", "b", "b_scale"))
    return {
        "d": partial(cutegen.blockwise_gemm, *operands),
        "o": partial(cutegen.attention, *(tensors[name] for name in "qkv"), causal=True),
    }


def kernels(arch):
    """Return the names of the kernels that the ops take: the GEMM's, then attention's."""
    empty = {k: torch.empty(shape, dtype=x, device="meta") for k, (shape, x) in TENSORS.items()}
    return [cutegen.generator.plan(call, arch=arch).kernels[0] for call in calls(empty).values()]


def build(folder, **variables):
    """Return the program's path."""
    variables |= {"Python_EXECUTABLE": sys.executable, "CMAKE_CUDA_COMPILER": headers.find_nvcc()}
    options = [f"-D{name}={value}" for name, value in variables.items()]
    for words in (["-S", ROOT / "examples/cpp", "-B", folder, *options], ["--build", folder]):
        done = subprocess.run(["cmake", *words], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "example"
