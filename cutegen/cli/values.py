"""Checks on the numbers and paths that the commands take."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import typer

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX
from cutegen.runtime import files

MOST_UNITS = 4096  # the most ranks, SMs or heads: beyond any machine, and quick to loop over


def count_option(*flags: str, help: str, least: int | None = 1, most: int = INT32_MAX) -> Any:
    """An integer option. Kernels take their sizes as int32, so no size may be larger."""
    return typer.Option(*flags, min=least, max=most, help=help)


def path_option(help: str) -> Any:
    """A path option that expands `~` as `cutegen.load` does. Shells leave it in `--out=~/x`."""
    return typer.Option(parser=_path, metavar="PATH", help=help)


def _path(text: str) -> Path:
    try:
        return files.expanded(text)
    except ArgumentError as error:
        raise typer.BadParameter(str(error)) from error


def sizes(text: str, counts: Container[int], form: str, name: str = "the shape") -> list[int]:
    """Return the sizes in a text such as "16x7168x2048" or "1,8,16"."""
    parts = [part.strip() for part in re.split(r"[x,]", text.lower())]
    if len(parts) not in counts or not all(part.isdecimal() for part in parts):
        raise ArgumentError(f"{name} is {text!r}; it must be {form}")
    if any(len(part) > 20 or int(part) > INT32_MAX for part in parts):
        raise ArgumentError(f"{name} is {text!r}; no size may exceed {INT32_MAX}")
    return [int(part) for part in parts]
