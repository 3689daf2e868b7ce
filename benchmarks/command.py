"""What the benchmark's commands share."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import cutegen
from cutegen.runtime import files


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except cutegen.CutegenError as failure:
        sys.exit(f"cutegen: {failure}")


def need_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU, and torch sees no CUDA device")


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None


def write_json(file: Path, content: Any) -> None:
    with files.writing(file):
        files.publish(file, json.dumps(content, indent=1).encode() + b"\n")
