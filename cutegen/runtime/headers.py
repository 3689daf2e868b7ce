"""Finding the CUTLASS and CUDA headers, and hashing those that a source can reach."""

import hashlib
import importlib.util
import os
import re
import shutil
from functools import cache
from pathlib import Path

from cuda import pathfinder

from cutegen._errors import CompilerNotFoundError

INSTALL_CUDA = "pip install 'cuda-toolkit[nvrtc,cudart,crt]' 'nvidia-cuda-cccl==13.0.*'"
_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]')
# CUTLASS names some of libcu++'s headers through a macro.
_STD_INCLUDE = re.compile(rb"CUDA_STD_HEADER\((\w+)\)")


def cutlass_dir() -> Path:
    package = importlib.util.find_spec("cutlass_library")
    if package is not None and package.origin is not None:
        folder = Path(package.origin).parent / "source" / "include"
        if (folder / "cute" / "tensor.hpp").is_file():
            return folder
    raise CompilerNotFoundError("found no CUTLASS headers; run: pip install nvidia-cutlass")


def find_nvcc() -> Path | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    places = [f"{home}/bin" for home in homes if home] + [None, "/usr/local/cuda/bin"]
    found = (shutil.which("nvcc", path=place) for place in places)
    return next((Path(path) for path in found if path), None)


def cuda_dirs() -> tuple[Path, ...]:
    """Return the include folders of the CUDA runtime and libcu++, preferring pip's packages."""
    folders = []
    for part in ("cudart", "cccl"):
        try:
            found = pathfinder.find_nvidia_header_directory(part)
        except RuntimeError:
            found = None
        if found is None:
            raise CompilerNotFoundError(f"found no CUDA {part} headers; run: {INSTALL_CUDA}")
        folders.append(Path(found))
    if not (folders[0] / "crt").is_dir():
        # torch installs the runtime's headers without crt/, which a toolkit keeps above libcu++.
        toolkit = next((p for p in (folders[1], folders[1].parent) if (p / "crt").is_dir()), None)
        if toolkit is None:
            raise CompilerNotFoundError(f"found no CUDA crt headers; run: {INSTALL_CUDA}")
        folders.append(toolkit)
    return tuple(dict.fromkeys(folders))


def digest(text: str, own: Path, libraries: tuple[Path, ...]) -> str:
    """Hash the contents of every header that `text` could include, whatever its conditionals.

    Paths and timestamps stay out, so the digest is the same in any installation. Headers under
    `own` are read every time. The libraries' hundreds are read once, until `forget` is called.
    """
    roots = tuple(map(str, (own, *libraries)))
    digests: dict[str, bytes] = {}
    pending = list(_includes(text.encode(), None, roots))
    while pending:
        path = pending.pop()
        if path not in digests:
            scan = _scan if path.startswith(roots[1:]) else _scan.__wrapped__
            digests[path], included = scan(path, roots)
            pending += included
    return hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()


def forget() -> None:
    _scan.cache_clear()
    _resolve.cache_clear()


@cache
def _scan(path: str, roots: tuple[str, ...]) -> tuple[bytes, tuple[str, ...]]:
    content = Path(path).read_bytes()
    named = hashlib.sha256(os.path.basename(path).encode() + b"\0" + content)
    return named.digest(), _includes(content, os.path.dirname(path), roots)


def _includes(content: bytes, folder: str | None, roots: tuple[str, ...]) -> tuple[str, ...]:
    names = _INCLUDE.findall(content)
    names += [(b"<", b"cuda/std/" + name) for name in _STD_INCLUDE.findall(content)]
    found = (
        _resolve(os.fsdecode(name), (folder, *roots) if folder and quote == b'"' else roots)
        for quote, name in names
    )
    return tuple(path for path in found if path)


@cache
def _resolve(name: str, roots: tuple[str, ...]) -> str | None:
    paths = (os.path.normpath(os.path.join(root, name)) for root in roots)
    return next((path for path in paths if os.path.isfile(path)), None)
