"""NVRTC and nvcc behind one interface."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from cutegen._errors import ArgumentError, CompileError, CompilerNotFoundError, CompilerWarning
from cutegen.runtime import headers, miscompiles
from cutegen.runtime.artifact import Binary, Source

_FLAGS = (
    "-std=c++17",
    "-DNDEBUG",
    "--ptxas-options=-v",
    "--ptxas-options=--register-usage-level=10",
)
_HEADER_HEAP_BYTES = 1 << 30  # CuTe overflows the default
_PRECOMPILING_DISK_BYTES = 16 << 30  # each of many processes writes some hundreds of megabytes


@dataclass(frozen=True)
class Target:
    """The chip to compile for."""

    code: str  # as the compiler spells it: sm_90a
    oldest_cuda: tuple[int, int]


@dataclass(frozen=True)
class Compiler(ABC):
    name: ClassVar[str]
    version: tuple[int, ...]
    path: str
    include_dirs: tuple[Path, ...]

    def __str__(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}"

    def require(self, target: Target) -> None:
        if self.version < target.oldest_cuda:
            raise CompilerNotFoundError(
                f"found {self} at {self.path}, but {target.code} needs CUDA "
                f"{'.'.join(map(str, target.oldest_cuda))} or later; upgrade it, or load a bundle "
                "that was built elsewhere"
            )

    def known_miscompile(self, target: Target) -> str | None:
        """Describe the wrong code that this release is known to generate for the target, if any."""
        return miscompiles.describe(str(self), self._exact_version, target.code)

    def warn_of_miscompile(self, target: Target) -> None:
        if text := self.known_miscompile(target):
            warnings.warn(text, CompilerWarning, stacklevel=1)

    def _exact_version(self) -> tuple[int, ...]:
        """Return the major and minor version and the build number, which tells updates apart."""
        return self.version

    def precompiling(self, folder: Path) -> "Compiler":
        """Return a compiler for many kernels, which may keep precompiled headers in `folder`."""
        return self

    @abstractmethod
    def flags(self, target: Target) -> list[str]: ...

    @abstractmethod
    def key(self, source: Source, target: Target) -> str:
        """Return a digest of everything that decides the cubin, and of nothing else."""

    @abstractmethod
    def compile(self, source: Source, target: Target) -> Binary: ...


@dataclass(frozen=True)
class _CppCompiler(Compiler):
    def key(self, source: Source, target: Target) -> str:
        included = headers.digest(source.cuda, source.include_dir, self.include_dirs)
        parts = [self._identity(), self.flags(target), included, source.name, source.cuda]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def compile(self, source: Source, target: Target) -> Binary:
        self.require(target)
        includes = [f"-I{folder}" for folder in (source.include_dir, *self.include_dirs)]
        cubin, log = self._run(source, [*self.flags(target), *includes])
        if cubin is None:
            raise CompileError(f"{self} could not compile {source.name} for {target.code}:\n{log}")
        return Binary(cubin, log)

    def _identity(self) -> str:
        return str(self)

    @abstractmethod
    def _run(self, source: Source, flags: list[str]) -> tuple[bytes | None, str]:
        """Return the cubin, or None on failure, and the log."""


@dataclass(frozen=True)
class Nvrtc(_CppCompiler):
    name = "nvrtc"
    header_dir: Path | None = None

    @classmethod
    def find(cls) -> "Nvrtc":
        try:
            from cuda import pathfinder
            from cuda.bindings import nvrtc

            _, *version = nvrtc.nvrtcVersion()
            path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        except (ImportError, RuntimeError, OSError) as error:
            raise CompilerNotFoundError(
                f"found no NVRTC library ({str(error).partition(chr(10))[0][:120]}); run: "
                f"{headers.INSTALL_CUDA}, or set CUTEGEN_COMPILER=nvcc"
            ) from error
        return cls(tuple(version), str(path), (headers.cutlass_dir(), *headers.cuda_dirs()))

    def precompiling(self, folder: Path) -> "Nvrtc":
        """Turn on precompiled headers, since parsing CuTe takes half of each compile."""
        from cuda.bindings import nvrtc

        if self.version < (12, 8) or shutil.disk_usage(folder).free < _PRECOMPILING_DISK_BYTES:
            return self
        nvrtc.nvrtcSetPCHHeapSize(_HEADER_HEAP_BYTES)
        return replace(self, header_dir=folder)

    def _exact_version(self) -> tuple[int, ...]:
        return _nvrtc_build() or self.version

    def _identity(self) -> str:
        # NVRTC does not report its patch level; the library's size tells its builds apart.
        return f"{self} {os.path.getsize(self.path) if os.path.isfile(self.path) else 0}"

    def flags(self, target: Target) -> list[str]:
        # A hit in NVRTC's own cache comes without ptxas's report.
        uncached = ["--no-cache"] if self.version >= (12, 9) else []
        return [*_FLAGS, f"--gpu-architecture={target.code}", "-default-device", *uncached]

    def _run(self, source: Source, flags: list[str]) -> tuple[bytes | None, str]:
        from cuda.bindings import nvrtc

        def read(size_of: Any, fetch: Any) -> bytes:
            buffer = bytearray(size_of(program)[1])
            fetch(program, buffer)
            return bytes(buffer)

        if self.header_dir:
            flags = [*flags, "--pch", f"--pch-dir={self.header_dir}", "--pch-messages=false"]
        file_name = f"{source.name}.cu".encode()
        status, program = nvrtc.nvrtcCreateProgram(source.cuda.encode(), file_name, 0, [], [])
        if status:
            return None, status.name
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            cubin = None if status else read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            return cubin, log.rstrip(b"\0").decode(errors="replace") or status.name
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@dataclass(frozen=True)
class Nvcc(_CppCompiler):
    name = "nvcc"

    @classmethod
    def find(cls) -> "Nvcc":
        path = headers.find_nvcc()
        if path is None:
            raise CompilerNotFoundError(
                "found no nvcc under CUDA_HOME, on PATH or in /usr/local/cuda; install the CUDA "
                "toolkit, or unset CUTEGEN_COMPILER to use NVRTC"
            )
        version = re.search(r"V(\d+)\.(\d+)\.(\d+)", _output([str(path), "--version"])[1])
        if version is None:
            raise CompilerNotFoundError(f"{path} --version names no CUDA release")
        plan = _output([str(path), "--dryrun", "-cubin", "probe.cu"])[1]
        settings = "".join(re.findall(r"INCLUDES=.*", plan))
        own = [Path(folder) for folder in re.findall(r'"(?:-I)?(/[^"]+)"', settings)]
        folders = (headers.cutlass_dir(), *(folder.resolve() for folder in own))
        return cls(tuple(map(int, version.groups())), str(path), folders)

    def flags(self, target: Target) -> list[str]:
        code = f"-gencode=arch={target.code.replace('sm_', 'compute_')},code={target.code}"
        return [*_FLAGS, code, "-cubin", "-O3", "--expt-relaxed-constexpr"]

    def _run(self, source: Source, flags: list[str]) -> tuple[bytes | None, str]:
        try:
            with tempfile.TemporaryDirectory(prefix="cutegen-") as folder:
                cuda, cubin = Path(folder, f"{source.name}.cu"), Path(folder, "kernel.cubin")
                cuda.write_text(source.cuda, encoding="utf-8")
                passed, log = _output([self.path, *flags, str(cuda), "-o", str(cubin)])
                return cubin.read_bytes() if passed else None, log
        except OSError as error:
            return None, str(error)


@cache
def _nvrtc_build() -> tuple[int, ...]:
    """Return NVRTC's version and build number, which only the banner of its PTX gives."""
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], [])[1]
    nvrtc.nvrtcCompileProgram(program, 0, [])
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1] or 0)
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    found = re.search(rb"V(\d+)\.(\d+)\.(\d+)", ptx)
    return tuple(map(int, found.groups())) if found else ()


def _output(command: list[str]) -> tuple[bool, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return False, str(error)
    return done.returncode == 0, done.stdout + done.stderr


def find() -> Compiler:
    """Return the compiler that CUTEGEN_COMPILER names: NVRTC unless it says nvcc."""
    return _find(os.environ.get("CUTEGEN_COMPILER") or "nvrtc")


@cache
def _find(name: str) -> Compiler:
    if name.lower() == "nvrtc":
        return Nvrtc.find()
    if name.lower() == "nvcc":
        return Nvcc.find()
    raise ArgumentError(f"CUTEGEN_COMPILER is {name!r}; it must be nvrtc or nvcc")
