"""A bundle's manifest, and what a damaged bundle still tells about itself."""

import contextlib
import itertools
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = "cutegen bundle"
FORMAT_VERSION = 1
NAME = "manifest.json"
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)

_KERNEL_FILE = re.compile(r"(\w+?_(sm\d+)(?:_\w+)?)-[0-9a-f]{8}\.(?:cubin|cu|py)")


@dataclass(frozen=True)
class Remains:
    """As much as is known about the bundle in a folder."""

    arch: str | None  # None if there is no trace of a bundle
    release: str | None
    kernels: list[str]
    command: str  # the `cutegen build` commands that made it, joined by &&

    @property
    def commands(self) -> list[list[str]]:
        """The words of each command."""
        try:
            groups = itertools.groupby(shlex.split(self.command), lambda word: word == "&&")
        except ValueError:
            return []
        return [list(words) for is_joint, words in groups if not is_joint]


def read(folder: Path) -> Any:
    """Return the manifest's content. A damaged manifest raises one of `DAMAGE`."""
    manifest = json.loads((folder / NAME).read_bytes())
    if manifest["format"] != FORMAT:
        raise ValueError(f"{NAME} has the format {manifest['format']!r}")
    return manifest


def remains(folder: Path) -> Remains:
    """Return what the manifest says, or if it is lost, what the kernels' file names say."""
    content: dict[str, Any] = {}
    with contextlib.suppress(*DAMAGE):
        content = read(folder)
    texts = {key: value for key, value in content.items() if isinstance(value, str)}
    found = _kernel_files(folder)
    listed = content.get("kernels")
    kernels = listed if listed and isinstance(listed, dict) else {file[1]: None for file in found}
    arch = texts.get("arch", "")
    if not re.fullmatch(r"sm\d+", arch):
        arch = found[0][2] if found else ""
    return Remains(arch or None, texts.get("release"), list(kernels), texts.get("command", ""))


def is_foreign(folder: Path) -> bool:
    """Whether the folder's manifest.json belongs to another program, so that it must be kept."""
    try:
        content = (folder / NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return False
    if not content.strip() or json.dumps(FORMAT).encode() in content:
        return False
    try:
        values = json.loads(content)
    except (ValueError, RecursionError):
        values = None
    could_be_damage = not values or (isinstance(values, dict) and "kernels" in values)
    return not (could_be_damage and _kernel_files(folder))


def own_files(folder: Path) -> set[str]:
    """Return the names of the kernels' files: those that the manifest lists, if it can be read."""
    try:
        entries = read(folder)["kernels"].values()
        return {Path(file["name"]).name for entry in entries for file in entry["files"].values()}
    except DAMAGE:
        return {file[0] for file in _kernel_files(folder)}


def _kernel_files(folder: Path) -> list[re.Match[str]]:
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError:
        return []
    return [match for name in names if (match := _KERNEL_FILE.fullmatch(name))]
