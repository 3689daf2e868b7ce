"""Bundles: folders of compiled kernels with their sources, bindings and a manifest.

A kernel's files carry a digest in their names, and the manifest is replaced last. So whenever a
build stops, the folder is still a whole bundle, the old one or the new.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cutegen._errors import BundleError
from cutegen.runtime import files, manifest
from cutegen.runtime.artifact import Binary, Source


@dataclass(frozen=True)
class Kernel:
    """A kernel's cubin and binding, which are all that it takes to run it."""

    name: str
    chip: str  # the chip that it was compiled for
    cubin: bytes
    binding: str
    compiler: str = ""  # all that built its bundle, as the manifest names them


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
    """Write compiled kernels as a bundle. With `add`, it keeps those that it already has."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            require_replaceable(folder)
            old = require_extensible(folder, release, arch) if add else {}
            compilers = f"{old.get('compiler', '')}, {compiler}".split(", ")
            superseded = manifest.own_files(folder)
            content = {
                "format": manifest.FORMAT,
                "format_version": manifest.FORMAT_VERSION,
                "release": release,
                "arch": arch,
                "compiler": ", ".join(dict.fromkeys(filter(None, compilers))),
                "command": " && ".join(x for x in (str(old.get("command", "")), command) if x),
                "kernels": old.get("kernels", {})
                | {source.name: _store(folder, source, binary) for source, binary in built},
            }
            files.publish(folder / manifest.NAME, json.dumps(content, indent=1).encode() + b"\n")
            for name in superseded - manifest.own_files(folder):
                (folder / name).unlink(missing_ok=True)


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that cannot be written, or whose manifest is some other program's."""
    files.require_folder(folder)
    with files.writing(folder / manifest.NAME):
        if manifest.is_foreign(folder):
            raise BundleError(
                f"{folder / manifest.NAME} is not a bundle's manifest; move it or choose another "
                "folder"
            )


def require_extensible(folder: Path, release: str, arch: str) -> Any:
    """Check that the folder is a whole bundle of this release and chip; return its manifest."""
    read(folder, release)
    if (content := manifest.read(folder))["arch"] != arch:
        raise BundleError(f"{folder} is a bundle for {content['arch']}; give that as --arch")
    return content


def read(folder: Path, release: str) -> list[Kernel]:
    """Check the whole bundle, then return its kernels."""
    try:
        content = manifest.read(folder)
        if (content["format_version"], content["release"]) != (manifest.FORMAT_VERSION, release):
            raise BundleError(
                f"{folder} was built by cutegen {content['release']} (bundle format "
                f"{content['format_version']}), but this is {release}; {_advice(folder)}"
            )
        arch = content["arch"]
        if not re.fullmatch(r"sm\d+", arch):
            raise ValueError(f"{manifest.NAME} has the arch {arch!r}")
        made = str(content.get("compiler"))
        return [
            Kernel(name, arch, _fetch(folder, x, "cubin"), _fetch(folder, x, "py").decode(), made)
            for name, x in content["kernels"].items()
        ]
    except manifest.DAMAGE as error:
        raise BundleError(f"{folder} is not a whole bundle ({error}); {_advice(folder)}") from error


def _advice(folder: Path) -> str:
    """Say how to get a whole bundle into the folder, from any working directory."""
    try:
        if os.path.isfile(folder):
            return "a bundle is a folder, and this is a file"
        if manifest.is_foreign(folder):
            return f"its {manifest.NAME} is another program's, so look in another folder"
        out = str(folder.absolute())
    except OSError:
        return "check the path and its permissions"
    if arch := manifest.remains(folder).arch:
        words = "--rebuild", "--arch", arch, "--out", out
        return f"rebuild it with: cutegen build {shlex.join(words)}"
    return f"build it with: cutegen build --out {shlex.quote(out)}"


def _store(folder: Path, source: Source, binary: Binary) -> dict[str, Any]:
    text = "dsl" if source.language == "dsl" else "cu"
    contents = {"cubin": binary.cubin, text: source.cuda.encode(), "py": source.binding.encode()}
    stored = {}
    for kind, content in contents.items():
        digest = hashlib.sha256(content).hexdigest()
        path = folder / f"{source.name}-{digest[:8]}.{'py' if kind == 'dsl' else kind}"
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
