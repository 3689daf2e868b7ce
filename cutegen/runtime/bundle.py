"""Bundles: folders of compiled kernels with their sources, bindings and a manifest.

A kernel's files carry a digest in their names, and the manifest is replaced last. So whenever a
build stops, the folder is still a whole bundle, the old one or the new.
"""

import contextlib
import hashlib
import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cutegen._errors import BundleError
from cutegen.runtime import files
from cutegen.runtime.artifact import Binary, Source

FORMAT = "cutegen bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Kernel:
    """All that it takes to run a kernel."""

    name: str
    chip: str  # that it was compiled for
    cubin: bytes
    binding: str


def write(
    folder: Path,
    built: Iterable[tuple[Source, Binary]],
    *,
    release: str,
    arch: str,
    compiler: str,
    command: str,
    add: bool = False,
) -> None:
    """With `add` the bundle keeps the kernels that it has."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            require_replaceable(folder)
            old = require_extensible(folder, release, arch) if add else {}
            superseded = _listed_files(folder)
            manifest = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "release": release,
                "arch": arch,
                "compiler": compiler,
                "command": f"{old['command']} && {command}" if old else command,
                "kernels": old.get("kernels", {})
                | {source.name: _store(folder, source, binary) for source, binary in built},
            }
            files.publish(folder / MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")
            for name in superseded - _listed_files(folder):
                (folder / name).unlink(missing_ok=True)


def require_replaceable(folder: Path) -> None:
    """Refuse a folder whose manifest is some other program's."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if json.dumps(FORMAT).encode() not in (folder / MANIFEST).read_bytes():
            raise BundleError(
                f"{folder / MANIFEST} is not a bundle's manifest; move it or choose another folder"
            )


def require_extensible(folder: Path, release: str, arch: str) -> Any:
    """Returns the manifest of a whole bundle of this release and chip."""
    read(folder, release)
    if (manifest := _manifest(folder))["arch"] != arch:
        raise BundleError(f"{folder} is a bundle for {manifest['arch']}; give that as --arch")
    return manifest


def read(folder: Path, release: str) -> list[Kernel]:
    """Check the whole bundle, then return its kernels."""
    command = f"cutegen build --out {shlex.quote(str(folder))}"
    try:
        manifest = _manifest(folder)
        command = manifest.get("command", command)
        if (manifest["format_version"], manifest["release"]) != (FORMAT_VERSION, release):
            raise BundleError(
                f"{folder} was built by cutegen {manifest['release']} (bundle format "
                f"{manifest['format_version']}), but this is {release}; rebuild it with: {command}"
            )
        return [
            Kernel(
                name, manifest["arch"], _fetch(folder, x, "cubin"), _fetch(folder, x, "py").decode()
            )
            for name, x in manifest["kernels"].items()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(
            f"{folder} is not a whole bundle ({error}); build it with: {command}"
        ) from error


def _manifest(folder: Path) -> Any:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise ValueError(f"{MANIFEST} has the format {manifest['format']!r}")
    return manifest


def _store(folder: Path, source: Source, binary: Binary) -> dict[str, Any]:
    contents = {"cubin": binary.cubin, "cu": source.cuda.encode(), "py": source.binding.encode()}
    stored = {}
    for kind, content in contents.items():
        digest = hashlib.sha256(content).hexdigest()
        path = folder / f"{source.name}-{digest[:8]}.{kind}"
        files.remove_drafts(path)
        files.publish(path, content)
        stored[kind] = {"name": path.name, "sha256": digest}
    report = binary.report
    return {
        "registers": report.registers,
        "shared_bytes": source.shared_bytes,
        "spill_bytes": report.spill_bytes,
        "files": stored,
    }


def _fetch(folder: Path, entry: Any, kind: str) -> bytes:
    listed = entry["files"][kind]
    content = (folder / Path(listed["name"]).name).read_bytes()
    if hashlib.sha256(content).hexdigest() != listed["sha256"]:
        raise ValueError(f"{listed['name']} is damaged")
    return content


def _listed_files(folder: Path) -> set[str]:
    try:
        entries = _manifest(folder)["kernels"].values()
        return {Path(file["name"]).name for entry in entries for file in entry["files"].values()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()
