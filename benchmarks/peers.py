"""Finding the peers that are installed."""

import importlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def module(*names: str) -> Any:
    """The first of these that imports, or None."""
    for name in names:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError):
            continue
    return None


@cache
def vllm_library(name: str) -> bool:
    """Register the torch ops in one of vLLM's libraries, without importing vLLM."""
    package = importlib.util.find_spec("vllm")
    for folder in (package and package.submodule_search_locations) or ():
        if (path := Path(folder, f"{name}.abi3.so")).is_file():
            torch.ops.load_library(str(path))
            return True
    return False
