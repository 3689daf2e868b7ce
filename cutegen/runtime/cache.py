"""The disk cache: one self-checking file per cubin, named by the digest of its inputs.

An entry is MAGIC, the SHA-256 of the rest, the log's length in eight bytes, the log and the cubin.
Readers take no lock and write nothing. Writers hold a lock that the system drops when they die.
"""

import hashlib
import os
from pathlib import Path

import filelock
import platformdirs

from cutegen.runtime import files, headers
from cutegen.runtime.artifact import Binary, Source
from cutegen.runtime.compiler import Compiler, Target

MAGIC = b"cutegen cache 1\n"
SUFFIX = ".kernel"
_ADVICE = "; make room there, or point CUTEGEN_CACHE_DIR at a writable folder"


def directory() -> Path:
    chosen = os.environ.get("CUTEGEN_CACHE_DIR")
    return files.expanded(chosen) if chosen else platformdirs.user_cache_path("cutegen")


def lookup(compiler: Compiler, source: Source, target: Target) -> Binary | None:
    return _read(_entry(compiler, source, target))


def get(compiler: Compiler, source: Source, target: Target) -> Binary:
    """Return the cached cubin, compiling it first if no other process has."""
    if binary := lookup(compiler, source, target):
        return binary
    compiler.require(target)
    headers.forget()  # the new entry's name must describe the headers that the compiler will read
    path = _entry(compiler, source, target)
    with files.writing(path.parent, _ADVICE):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if binary := _read(path):
                return binary
            binary = compiler.compile(source, target)
            files.remove_drafts(path)
            log = binary.log.encode()
            body = len(log).to_bytes(8, "little") + log + binary.cubin
            files.publish(path, MAGIC + hashlib.sha256(body).digest() + body)
    return binary


def _entry(compiler: Compiler, source: Source, target: Target) -> Path:
    return directory() / f"{compiler.key(source, target)}{SUFFIX}"


def _read(path: Path) -> Binary | None:
    """Return an entry, or None if it is missing or damaged. The next writer then replaces it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[len(MAGIC) + 32 :]
    if not content.startswith(MAGIC + hashlib.sha256(body).digest()):
        return None
    log_end = 8 + int.from_bytes(body[:8], "little")
    return Binary(cubin=body[log_end:], log=body[8:log_end].decode())
