"""The `cutegen build` commands that a bundle's manifest records, and reading them back."""

import re
import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cutegen._errors import ArgumentError
from cutegen.cli.options import Request, flag_of
from cutegen.runtime import files

_INTEGERS = ("--sm-count", "--tp", "--page-size", "--group-size")


def command(request: Request, out: Path, *others: str) -> str:
    """Return the command that builds the same bundle again, from any working directory."""
    words = ["cutegen", "build", *others, "--arch", request.arch, "--out", str(out.absolute())]
    anywhere = replace(request, model=request.model.absolute() if request.model else None)
    for name, value in anywhere.given().items():
        for each in value if isinstance(value, list) else [value]:
            words.append(flag_of(name) if each is True else f"{flag_of(name)}={each}")
    return shlex.join([*words, *(request.patterns or ())])


def request_of(words: list[str], arch: str) -> Request:
    """Return the request whose `command` has these words, for the target `arch`."""
    names = {flag_of(x.name): x.name for x in fields(Request)}
    given: dict[str, Any] = {"gemm": [], "patterns": []}
    remaining = iter(words[2:])
    for word in remaining:
        flag, has_value, text = word.partition("=")
        if word in ("--arch", "--out"):
            next(remaining, None)
        elif not word.startswith("--"):
            given["patterns"].append(word)
        elif flag == "--gemm":
            given["gemm"].append(text)
        elif flag in _INTEGERS and re.fullmatch(r"-1|[1-9]\d{0,8}", text):
            given[names[flag]] = int(text)
        elif flag == "--model":
            given["model"] = files.expanded(text)
        elif flag in names and flag not in _INTEGERS:
            given[names[flag]] = text if has_value else True
        elif flag != "--add":
            raise ArgumentError(f"this release does not take {word}")
    return replace(Request(**given), arch=arch)
