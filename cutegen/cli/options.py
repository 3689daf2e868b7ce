"""Options that several commands share, and the kernels that they select."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from cutegen import archs
from cutegen._errors import ArgumentError
from cutegen.emitters import catalog
from cutegen.emitters.choice import Machine
from cutegen.emitters.elements import parse_float
from cutegen.emitters.gemm.choose import GemmProblem, choose, shortlist
from cutegen.emitters.gemm.variants import Epilogue
from cutegen.emitters.spec import Spec

Patterns = Annotated[
    list[str] | None,
    typer.Argument(help="Kernel names or wildcards. With none, and no --gemm: the catalog."),
]
ArchName = Annotated[str, typer.Option("--arch", help=f"The target: {', '.join(archs.ARCHS)}.")]
ArchNames = Annotated[
    str, typer.Option("--arch", help=f"The target: {', '.join(archs.ARCHS)}, or all.")
]
Gemms = Annotated[
    list[str] | None,
    typer.Option(
        "--gemm",
        metavar="[Mx]NxK",
        help="The kernels for an N x K weight, at every M or at one. May be repeated.",
    ),
]
OutDtype = Annotated[str, typer.Option(help="A GEMM's output: bf16, fp16 or fp32.")]
Bias = Annotated[str | None, typer.Option(help="The type of a GEMM's bias, if it has one.")]
Accumulate = Annotated[bool, typer.Option("--accumulate", help="A GEMM adds to its output.")]
SmCount = Annotated[
    int | None, typer.Option(min=1, help="The SMs to plan for. The default is the whole card.")
]
BatchInvariant = Annotated[
    bool, typer.Option("--batch-invariant", help="Plan as configure(batch_invariant=True) does.")
]


def sizes(text: str, counts: tuple[int, ...], form: str) -> list[int]:
    parts = re.split(r"[x,]", text.lower())
    if len(parts) not in counts or not all(part.strip().isdecimal() for part in parts):
        raise ArgumentError(f"the shape is {text!r}; it must be {form}")
    return [int(part) for part in parts]


@dataclass(frozen=True)
class Request:
    """The shared options, as they were given."""

    arch: str
    out_dtype: str
    bias: str | None
    accumulate: bool
    sm_count: int | None
    batch_invariant: bool
    patterns: Sequence[str] = ()
    gemms: Sequence[str] = ()

    @property
    def chip(self) -> archs.Chip:
        return archs.chip(self.arch)

    @property
    def machine(self) -> Machine:
        whole = self.chip.sm_count
        sm_count = self.sm_count or whole
        return Machine(archs.get(self.arch), sm_count, sm_count < whole, self.batch_invariant)

    @property
    def epilogue(self) -> Epilogue:
        bias = None if self.bias is None else parse_float("--bias", self.bias)
        return Epilogue(parse_float("--out-dtype", self.out_dtype), bias, self.accumulate)

    def each_target(self, everything: bool = False) -> list["Request"]:
        """With `all`, each target takes the patterns that it has a match for."""
        if self.arch != "all":
            return [self]
        own = {
            name: [x for x in self.patterns if catalog.search(arch, x, everything)]
            for name, arch in archs.ARCHS.items()
        }
        for pattern in self.patterns:
            if not any(pattern in found for found in own.values()):
                raise ArgumentError(f"no kernel of any target matches {pattern!r}")
        wanted = (name for name in own if own[name] or self.gemms or not self.patterns)
        return [replace(self, arch=name, patterns=own[name]) for name in wanted]

    def folder(self, part: "Request", out: Path | None, default: Path) -> Path:
        """Where one of those writes. With `all`, each has a subfolder."""
        return out if out and self.arch != "all" else (out or default) / part.chip.name

    def select(self, everything: bool = False) -> list[Spec]:
        if not self.gemms and self._gemm_words():
            raise ArgumentError(f"{self._gemm_words()[0]} describes a GEMM, so it needs --gemm")
        if not self.patterns and not self.gemms:
            return catalog.catalog(self.machine.arch)
        specs = catalog.matching(self.machine.arch, self.patterns, everything)
        for text in self.gemms:
            *m, n, k = sizes(text, (2, 3), "NxK or MxNxK, such as 7168x2048")
            problem = GemmProblem(m[0] if m else 1, n, k, self.epilogue)
            choice = choose(problem, self.machine) if m else None
            specs += [choice.spec] if choice else shortlist(n, k, self.epilogue, self.machine)
        return list(dict.fromkeys(specs))

    def command(self, out: object) -> str:
        """The command that builds the same bundle again."""
        words = ["cutegen", "build", "--arch", self.arch, "--out", str(out), *self._gemm_words()]
        return shlex.join([*words, *(f"--gemm={text}" for text in self.gemms), *self.patterns])

    def _gemm_words(self) -> list[str]:
        given = {
            f"--out-dtype={self.out_dtype}": self.out_dtype != "bf16",
            f"--bias={self.bias}": self.bias,
            "--accumulate": self.accumulate,
            f"--sm-count={self.sm_count}": self.sm_count,
            "--batch-invariant": self.batch_invariant,
        }
        return [word for word, present in given.items() if present]
