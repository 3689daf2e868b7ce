"""cutegen list, generate and build"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutegen import _build
from cutegen._errors import ArgumentError, CompileError
from cutegen.cli import options as o
from cutegen.emitters import catalog
from cutegen.runtime import bundle


def list_kernels(
    patterns: o.Patterns = None,
    arch: o.ArchName = "sm90",
    everything: Annotated[
        bool, typer.Option("--all", help="Look beyond the catalog, at every variant.")
    ] = False,
    gemm: o.Gemms = None,
    out_dtype: o.OutDtype = "bf16",
    bias: o.Bias = None,
    accumulate: o.Accumulate = False,
    sm_count: o.SmCount = None,
    batch_invariant: o.BatchInvariant = False,
) -> None:
    """Name the kernels that generate and build would take."""
    request = o.Request(arch, out_dtype, bias, accumulate, sm_count, batch_invariant)
    specs = request.select(patterns, gemm)
    if everything:
        if gemm:
            raise ArgumentError("--all and --gemm exclude each other")
        specs = catalog.matching(request.machine.arch, patterns or ["*"], everything=True)
    print(*(spec.name for spec in specs), sep="\n")


def generate(
    patterns: o.Patterns = None,
    arch: o.ArchName = "sm90",
    out: Annotated[
        Path | None, typer.Option(help="The folder. [default: build/generated/ARCH]")
    ] = None,
    sample: Annotated[
        bool,
        typer.Option("--sample", help="One kernel per schedule, in place of those in the folder."),
    ] = False,
    gemm: o.Gemms = None,
    out_dtype: o.OutDtype = "bf16",
    bias: o.Bias = None,
    accumulate: o.Accumulate = False,
    sm_count: o.SmCount = None,
    batch_invariant: o.BatchInvariant = False,
) -> None:
    """Write kernels' CUDA sources, their Python bindings and the headers that they include."""
    request = o.Request(arch, out_dtype, bias, accumulate, sm_count, batch_invariant)
    target, specs = request.machine.arch, request.select(patterns, gemm)
    if sample:
        if patterns or gemm:
            raise ArgumentError(
                "--sample chooses the kernels itself, so it takes no pattern or --gemm"
            )
        specs = catalog.samples(target)
    folder = out or Path("build", "generated", target.name)
    _build.generate(specs, folder, prune=sample, headers=not sample)
    print(f"wrote the sources and bindings of {len(specs)} kernels to {folder}")


def build(
    patterns: o.Patterns = None,
    arch: o.ArchName = "sm90",
    out: Annotated[
        Path | None, typer.Option(help="The bundle's folder. [default: build/ARCH]")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Compilers at once. [default: one a core]")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a spill or a performance warning from ptxas.")
    ] = False,
    gemm: o.Gemms = None,
    out_dtype: o.OutDtype = "bf16",
    bias: o.Bias = None,
    accumulate: o.Accumulate = False,
    sm_count: o.SmCount = None,
    batch_invariant: o.BatchInvariant = False,
) -> None:
    """Compile kernels into the cache and a bundle, which cutegen.load runs with no compiler."""
    request = o.Request(arch, out_dtype, bias, accumulate, sm_count, batch_invariant)
    target, specs = request.machine.arch, request.select(patterns, gemm)
    folder = out or Path("build", target.name)
    bundle.require_replaceable(folder)
    columns = TextColumn("compiling"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=len(specs))
        binaries = _build.compile_all(specs, target, jobs, lambda: progress.advance(task))

    width = max(len(spec.name) for spec in specs)
    print(f"{'kernel':<{width}}  registers  shared bytes  spilled bytes")
    faults = []
    for spec, report in zip(specs, (binary.report for binary in binaries), strict=True):
        figures = f"{report.registers:>9}  {spec.shared.nbytes:>12}  {report.spill_bytes:>13}"
        print(f"{spec.name:<{width}}  {figures}")
        faults += [f"{spec.name}: {fault}" for fault in report.faults if not spec.debug]
    if strict and faults:
        raise CompileError("\n".join(["no bundle was written, because of --strict:", *faults]))
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    _build.write_bundle(folder, specs, binaries, target, request.command(folder, patterns, gemm))
    print(f"wrote a bundle of {len(specs)} kernels; use it with cutegen.load({str(folder)!r})")
