"""Builds and runs probe.cu, whose mistakes test the model's rules."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from blackwell import toolchain
from blackwell.model import ModelledKernel, Settings, launch_with
from cutegen.runtime import driver

MISTAKES = (
    *("None", "NoStoreWait", "NoLoadWait", "NoMmaWait", "NoCommit", "UnseenPhase", "SecondIssuer"),
    *("OddAllocation", "NoDeallocation", "AssumedBase", "PastTheEnd", "OtherQuarter", "OwnColumn"),
    *("OperandOutside", "DisabledLanes", "UncalibratedN", "UncalibratedSwizzle"),
)
_THREADS, _SHARED_BYTES = 128, 3072


@cache
def ptx() -> str:
    mistakes = ", ".join(f"k{name}" for name in MISTAKES)
    cuda = f"enum Mistake {{ {mistakes} }}; {Path(__file__).with_suffix('.cu').read_text()}"
    flags = ["-std=c++17", "-arch=compute_100f", "-default-device", "-lineinfo"]
    return toolchain.to_ptx("probe", cuda, flags).decode()


@cache
def _loaded() -> tuple[ModelledKernel, driver.Function]:
    kernel = ModelledKernel("probe", ptx())
    return kernel, driver.load(toolchain.assemble(kernel.ptx), "probe", _SHARED_BYTES, 0)


def is_right(mistake: str, settings: Settings) -> bool:
    """Run the kernel with this mistake, and return whether its results are right."""
    kernel, function = _loaded()
    out = torch.zeros(_THREADS, device="cuda")
    arguments = ctypes.c_uint64(out.data_ptr()), ctypes.c_int(MISTAKES.index(mistake))
    launch = launch_with(function, arguments, (1, 1, 1), 1, _THREADS, _SHARED_BYTES)
    kernel.run(launch, 1, [], settings)
    return bool((out == 32).all())
