"""CuTe DSL as a compiler of bare cubins, which run through cutegen's own bindings.

The DSL runs in a process of its own. It reads its settings from the environment when it is
imported, and the caller, such as vLLM, may have imported it with others.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache as memoized
from pathlib import Path

from cutegen._errors import CompileError, CompilerNotFoundError
from cutegen.runtime import cache
from cutegen.runtime.artifact import Binary, Source
from cutegen.runtime.compiler import Compiler, Target

RELEASES = ((4, 9), (4, 8))  # the range of the dsl extra in pyproject.toml
_INSTALL = "pip install 'nvidia-cutlass-dsl[cu13]>=4.8,<4.10'"
# The DSL reads its functions' source, so the kernel is imported from a file.
_DRIVER = """
import pathlib, sys
import generated_kernel
compiled = generated_kernel.compile_launch(sys.argv[1])
pathlib.Path("out.cubin").write_bytes(compiled.__cubin__)
pathlib.Path("out.ptx").write_text(compiled.__ptx__)
"""


@dataclass(frozen=True)
class DslCompiler(Compiler):
    name = "cutlass-dsl"

    def require(self, target: Target) -> None:
        """The DSL brings its own ptxas, which knows every target that has DSL kernels."""

    def known_miscompile(self, target: Target) -> None:
        return None

    def flags(self, target: Target) -> list[str]:
        return [f"--gpu-arch {target.code}", "--ptxas-options '--register-usage-level=10 -v'"]

    def key(self, source: Source, target: Target) -> str:
        """Patch releases share their entries, so that `cached_without_dsl` can find them."""
        parts = [self.name, self.version[:2], self.flags(target), source.name, source.cuda]
        return hashlib.sha256(json.dumps([*parts, source.parameter_bytes]).encode()).hexdigest()

    def compile(self, source: Source, target: Target) -> Binary:
        return self.compile_with_ptx(source, target)[0]

    def compile_with_ptx(self, source: Source, target: Target) -> tuple[Binary, str]:
        """Return the cubin and its PTX, after checking that the binding can launch it."""
        cubin, ptx, log = _run_dsl(source, self.flags(target), target.code)
        if cubin is None:
            raise CompileError(f"{self} could not compile {source.name} for {target.code}:\n{log}")
        if problem := interface_mismatch(source, ptx):
            raise CompileError(f"{self} compiled {source.name} with {problem}; run: {_INSTALL}")
        return Binary(cubin, log), ptx


def interface_mismatch(source: Source, ptx: str) -> str | None:
    """Describe how the PTX's entry point differs from what the binding assumes, if it does.

    How the DSL passes a kernel's arguments is not a documented interface, so no build trusts it.
    """
    entries = re.findall(r"\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{", ptx, re.S)
    if (names := [name for name, _, _ in entries]) != [source.entry_point]:
        return f"the entry points {names}, but its binding loads {source.entry_point}"
    _, parameters, directives = entries[0]
    declared = re.findall(r"\.param\b[^,]*?\.[busf](\d+)\b[^,\[]*(?:\[(\d+)\])?", parameters)
    sizes = tuple(int(bits) // 8 * int(count or 1) for bits, count in declared)
    if sizes != source.parameter_bytes:
        return f"parameters of {sizes} bytes, but its binding passes {source.parameter_bytes}"
    if "reqnctapercluster" in directives or "explicitcluster" in directives:
        return "a fixed cluster launch, but its binding chooses the cluster"
    return None


def _run_dsl(source: Source, flags: list[str], code: str) -> tuple[bytes | None, str, str]:
    """Return the cubin, or None on failure, the PTX and the log."""
    environment = {k: x for k, x in os.environ.items() if not k.startswith("CUTE_DSL_")}
    environment |= {
        "CUTE_DSL_ARCH": code,
        "CUDA_VISIBLE_DEVICES": "",  # compiling must not open a context
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    # The DSL gives ptxas's report only as a remark.
    outputs = "--keep-cubin --keep-ptx --remark-filter ptxas --remark-output remarks.yaml"
    options = " ".join([*flags, outputs])
    try:
        with tempfile.TemporaryDirectory(prefix="cutegen-") as folder:
            Path(folder, "generated_kernel.py").write_text(source.cuda, encoding="utf-8")
            done = subprocess.run(
                [sys.executable, "-c", _DRIVER, options],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                return None, "", done.stdout + done.stderr
            remarks = Path(folder, "remarks.yaml").read_text(errors="replace")
            log = "\n".join(dict.fromkeys(re.findall(r"ptxas (?:info|warning| ).*", remarks)))
            return Path(folder, "out.cubin").read_bytes(), Path(folder, "out.ptx").read_text(), log
    except OSError as error:
        return None, "", str(error)


@memoized
def _installed() -> str | None:
    try:
        return importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError:
        return None


def find() -> DslCompiler:
    if (text := _installed()) is None:
        raise CompilerNotFoundError(f"found no nvidia-cutlass-dsl; run: {_INSTALL}")
    version = tuple(map(int, re.findall(r"\d+", text)[:3]))
    if version[:2] not in RELEASES:
        known = " and ".join(f"{major}.{minor}" for major, minor in sorted(RELEASES))
        raise CompilerNotFoundError(
            f"found nvidia-cutlass-dsl {text}, but the DSL kernels need {known}; run: {_INSTALL}"
        )
    return DslCompiler(version, "", ())


def cached_without_dsl(source: Source, target: Target) -> Binary | None:
    """Where no usable DSL is installed, return the cubin that another machine left in the cache."""
    try:
        find()
    except CompilerNotFoundError:
        entries = (cache.lookup(DslCompiler(x, "", ()), source, target) for x in RELEASES)
        return next(filter(None, entries), None)
    return None
