"""Finding the baselines that are installed.

They come from two releases of vLLM, whose ops have different signatures and which cannot be
installed together. Each release is used only for the families that were written against it.
"""

import ctypes
import importlib
import importlib.util
import runpy
from functools import cache
from pathlib import Path
from typing import Any

import torch

from cutegen import _settings

OLDER_VLLM = "0.26"  # The benchmark loads its libraries, and never starts the package.
NEWER_VLLM = "0.36"  # The benchmark calls its Python functions.
_NEWER_FAMILIES = (
    "fp8-layer",
    "bf16-layer",
    "w4a8-layer",
    "int4",
    "w8a8",
    "latent",
    "sparse",
    "index",
)


def release_for(name: str) -> str:
    """Return the release of vLLM beside which a case is measured."""
    return NEWER_VLLM if name.split("/")[-2] in _NEWER_FAMILIES else OLDER_VLLM


@cache
def vllm_version() -> str | None:
    """Return vLLM's version without importing the package, or None if it states none."""
    file = _file_in("vllm", "_version.py")
    return str(runpy.run_path(str(file))["__version__"]) if file else None


def installed_release() -> str | None:
    """Return the release whose baselines can run. Other versions are tried as the older one."""
    if (vllm_version() or "").startswith(f"{NEWER_VLLM}."):
        return NEWER_VLLM
    return OLDER_VLLM if importlib.util.find_spec("vllm") else None


def vllm_module(name: str) -> Any:
    """Import a module of the newer vLLM, or return None if that release is not installed."""
    return importlib.import_module(f"vllm.{name}") if installed_release() == NEWER_VLLM else None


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
    """Whether our kernels are sm90's. The others meet only baselines that use mma.sync."""
    return _settings.current().arch in (None, "sm90")


def deepgemm() -> Any:
    vendored = ["vllm.third_party.deep_gemm"] if installed_release() == OLDER_VLLM else []
    return module(*vendored, "deep_gemm") if on_hopper() else None


def fa3() -> bool:
    return on_hopper() and vllm_library("vllm_flash_attn/_vllm_fa3_C")


def _file_in(package: str, name: str) -> Path | None:
    """Find a file in a package without importing the package."""
    found = importlib.util.find_spec(package)
    paths = (Path(folder, name) for folder in (found and found.submodule_search_locations) or ())
    return next((path for path in paths if path.is_file()), None)


@cache
def vllm_library(name: str) -> bool:
    """Register the torch ops in one of the older vLLM's libraries."""
    if installed_release() != OLDER_VLLM:
        return False
    if path := _file_in("vllm", f"{name}.abi3.so"):
        torch.ops.load_library(str(path))
    return path is not None


@cache
def shared_library(package: str, name: str) -> ctypes.CDLL | None:
    if path := _file_in(package, f"{name}.so"):
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # it may expect the driver to be loaded
        return ctypes.CDLL(str(path))
    return None
