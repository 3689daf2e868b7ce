"""Finding the peers that are installed."""

import ctypes
import importlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import torch

from cutegen import _settings


@cache
def module(*names: str) -> Any:
    """The first of these that imports, or None."""
    for name in names:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError):
            continue
    return None


def on_hopper() -> bool:
    """Whether our kernels are sm90's. The others meet only peers that also use mma.sync."""
    return _settings.current().arch in (None, "sm90")


def deepgemm() -> Any:
    return module("vllm.third_party.deep_gemm", "deep_gemm") if on_hopper() else None


def fa3() -> bool:
    return on_hopper() and vllm_library("vllm_flash_attn/_vllm_fa3_C")


def _file_in(package: str, name: str) -> Path | None:
    """It does not import the package."""
    found = importlib.util.find_spec(package)
    paths = (Path(folder, name) for folder in (found and found.submodule_search_locations) or ())
    return next((path for path in paths if path.is_file()), None)


@cache
def vllm_library(name: str) -> bool:
    """Register the torch ops in one of vLLM's libraries."""
    if path := _file_in("vllm", f"{name}.abi3.so"):
        torch.ops.load_library(str(path))
    return path is not None


@cache
def shared_library(package: str, name: str) -> ctypes.CDLL | None:
    if path := _file_in(package, f"{name}.so"):
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # it may expect the driver to be loaded
        return ctypes.CDLL(str(path))
    return None
