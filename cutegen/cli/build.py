"""cutegen list, generate and build"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutegen import _build
from cutegen._errors import ArgumentError, CompileError
from cutegen.cli import options as o
from cutegen.emitters import catalog
from cutegen.emitters.spec import Spec
from cutegen.runtime import bundle
from cutegen.runtime.artifact import Binary


@o.taking_request()
def list_kernels(
    request: o.Request,
    everything: Annotated[
        bool, typer.Option("--all", help="Look beyond the catalog, at every variant.")
    ] = False,
) -> None:
    """Name the kernels that generate and build would take."""
    if everything and request.describes_layers:
        raise ArgumentError("--all excludes --gemm and --model")
    request = replace(request, patterns=request.patterns or ["*"] * everything)
    for part in request.each_target(everything):
        print(*(spec.name for spec in part.select(everything)), sep="\n")


@o.taking_request()
def generate(
    request: o.Request,
    out: Annotated[
        Path | None, typer.Option(help="The folder. [default: build/generated/ARCH]")
    ] = None,
    sample: Annotated[
        bool,
        typer.Option("--sample", help="One kernel per schedule, in place of those in the folder."),
    ] = False,
) -> None:
    """Write kernels' CUDA sources, their Python bindings and the headers that they include."""
    if sample and (request.patterns or request.describes_layers):
        raise ArgumentError("--sample chooses the kernels itself, so it takes no other choice")
    for part, selected in [(part, part.select()) for part in request.each_target()]:
        specs = catalog.samples(part.machine.arch) if sample else selected
        folder = request.folder(part, out, Path("build", "generated"))
        _build.generate(specs, folder, prune=sample, headers=not sample)
        print(f"wrote the sources and bindings of {len(specs)} kernels to {folder}")


@o.taking_request()
def build(
    request: o.Request,
    out: Annotated[
        Path | None, typer.Option(help="The bundle's folder. [default: build/ARCH]")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Compilers at once. [default: one a core]")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a spill or a performance warning from ptxas.")
    ] = False,
    add: Annotated[
        bool, typer.Option("--add", help="Keep the kernels that the bundle already has.")
    ] = False,
) -> None:
    """Compile kernels into the cache and a bundle, which cutegen.load runs with no compiler."""
    parts = [(part, part.select()) for part in request.each_target()]
    folders = [request.folder(part, out, Path("build")) for part, _ in parts]
    for (part, _), folder in zip(parts, folders, strict=True):
        bundle.require_replaceable(folder)
        if add:
            bundle.require_extensible(folder, _build.release(), part.chip.name)
    columns = TextColumn("compiling"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=sum(len(specs) for _, specs in parts))
        advance = partial(progress.advance, task)
        built = [_build.compile_all(specs, part.chip, jobs, advance) for part, specs in parts]

    faults = _report(
        [spec for _, specs in parts for spec in specs], [x for each in built for x in each]
    )
    if strict and faults:
        raise CompileError("\n".join(["no bundle was written, because of --strict:", *faults]))
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    for (part, specs), binaries, folder in zip(parts, built, folders, strict=True):
        command = part.command(folder, *["--add"] * add)
        _build.write_bundle(folder, specs, binaries, part.chip, command, add)
        done = (
            f"added {len(specs)} kernels to the bundle"
            if add
            else f"wrote a bundle of {len(specs)} kernels"
        )
        print(f"{done}; use it with cutegen.load({str(folder)!r})")


def _report(specs: list[Spec], binaries: list[Binary]) -> list[str]:
    """Print what each kernel takes, and return their faults."""
    width = max(len(spec.name) for spec in specs)
    print(f"{'kernel':<{width}}  registers  shared bytes  spilled bytes")
    faults = []
    for spec, report in zip(specs, (binary.report for binary in binaries), strict=True):
        figures = f"{report.registers:>9}  {spec.shared.nbytes:>12}  {report.spill_bytes:>13}"
        print(f"{spec.name:<{width}}  {figures}")
        faults += [f"{spec.name}: {fault}" for fault in report.faults if not spec.debug]
    return faults
