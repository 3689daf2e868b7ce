"""Generated CUDA kernels for LLM inference. The names in `__all__` are the public interface."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cutegen._errors import (
    ArgumentError,
    BundleError,
    CompileError,
    CutegenError,
    DriverError,
    StorageError,
    UnsupportedError,
)
from cutegen._settings import configure
from cutegen._version import __version__

if TYPE_CHECKING:
    from cutegen._kernels import load
    from cutegen.ops import blockwise_gemm, quantize_fp8

__all__ = [
    "ArgumentError",
    "BundleError",
    "CompileError",
    "CutegenError",
    "DriverError",
    "StorageError",
    "UnsupportedError",
    "__version__",
    "blockwise_gemm",
    "configure",
    "load",
    "quantize_fp8",
]

# Imported on first use, so that generating and building kernels never waits for torch.
_LAZY = {"blockwise_gemm": "ops", "quantize_fp8": "ops", "load": "_kernels"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'cutegen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"cutegen.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


if sys.modules.get("torch") is not None:
    importlib.import_module("cutegen.ops")  # registers torch.ops.cutegen
