"""cutegen list, generate and build"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from cutegen._errors import ArgumentError, BundleError, CompileError
from cutegen.archs import Chip
from cutegen.cli import options as o
from cutegen.cli import rebuild as rebuilding
from cutegen.cli import recorded, shared
from cutegen.cli.values import count_option, path_option
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.jit import build as _build
from cutegen.runtime import bundle
from cutegen.runtime.artifact import Report

# fused_moe runs these C++ kernels around its two DSL GEMMs, so a bundle for it needs them too.
_EXPERT_LAYER_HELPERS = ("moe_align_*", "moe_sum_*")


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
    request = replace(request, patterns=request.patterns or (["*"] if everything else []))
    for part in request.each_target(everything):
        for spec in part.select(everything):
            print(spec.name)
    request.print_uncovered(to_stderr=True)


@o.taking_request()
def generate(
    request: o.Request,
    out: Annotated[Path | None, path_option("The folder. [default: build/generated/ARCH]")] = None,
    sample: Annotated[
        bool,
        typer.Option("--sample", help="One kernel per schedule, in place of those in the folder."),
    ] = False,
    launcher: Annotated[
        bool, typer.Option("--launcher", help="Add a C++ header that launches each kernel.")
    ] = False,
) -> None:
    """Write kernels' CUDA sources, their Python bindings and the headers that they include.

    With --language dsl, each kernel is one Python file that needs only nvidia-cutlass-dsl.
    """
    if sample and (request.patterns or request.describes_layers):
        raise ArgumentError("--sample chooses the kernels itself, so it takes no other choice")
    for part, selected in [(part, part.select()) for part in request.each_target()]:
        specs = catalog.samples(part.machine.arch, part.language) if sample else selected
        if launcher and any(spec.language == "dsl" for spec in specs):
            raise ArgumentError("--launcher is for C++ kernels; a DSL kernel has its own `launch`")
        folder = request.folder(part, out, Path("build", "generated"))
        _build.generate(specs, folder, prune=sample, headers=not sample, launchers=launcher)
        files = "sources, bindings and launchers" if launcher else "sources and bindings"
        files = "sources" if part.language == "dsl" else files
        print(f"wrote the {files} of {len(specs)} kernels to {folder}")
    request.print_uncovered()


@o.taking_request()
def build(
    request: o.Request,
    out: Annotated[Path | None, path_option("The bundle's folder. [default: build/ARCH]")] = None,
    jobs: Annotated[
        int | None, count_option(help="Parallel compilers. [default: one per core]")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a spill or a performance warning from ptxas.")
    ] = False,
    add: Annotated[
        bool, typer.Option("--add", help="Keep the kernels that the bundle already has.")
    ] = False,
    rebuild: Annotated[
        bool,
        typer.Option("--rebuild", help="Compile a damaged or outdated bundle's kernels again."),
    ] = False,
) -> None:
    """Compile kernels into the cache and a bundle, which cutegen.load runs with no compiler."""
    if add and rebuild:
        raise ArgumentError("--rebuild excludes --add; it keeps the bundle's kernels by itself")
    orders = [
        _order(part, request.folder(part, out, Path("build")), add, rebuild)
        for part in request.each_target()
    ]
    total = sum(len(order.specs) for order in orders)
    with shared.progress("compiling", total, transient=False) as advance:
        built = [_build.compile_all(order.specs, order.chip, jobs, advance) for order in orders]

    specs = [spec for order in orders for spec in order.specs]
    reports = [binary.report for binaries in built for binary in binaries]
    faults = [
        f"{spec.name}: {fault}"
        for spec, report in zip(specs, reports, strict=True)
        for fault in report.faults
        if not spec.debug
    ]
    if strict and faults:
        _print_table(specs, reports)
        raise CompileError("\n".join(["no bundle was written, because of --strict:", *faults]))
    # The bundles are written ahead of any output, which a closed pipe would cut short.
    for order, binaries in zip(orders, built, strict=True):
        _build.write_bundle(order.folder, order.specs, binaries, order.chip, order.command, add)
    _print_table(specs, reports)
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    for order in orders:
        count = len(order.specs)
        done = (
            f"added {count} kernels to the bundle" if add else f"wrote a bundle of {count} kernels"
        )
        print(f"{done}; use it with cutegen.load({str(order.folder)!r})")
    request.print_uncovered()


class _Order(NamedTuple):
    """One bundle to build."""

    folder: Path
    chip: Chip
    specs: list[Spec]
    command: str  # for the manifest


def _order(request: o.Request, folder: Path, add: bool, rebuild: bool) -> _Order:
    """Choose one target's kernels, and check its folder before anything is compiled."""
    chip = request.chip
    chooses = bool(request.patterns or request.describes_layers) or not rebuild
    specs = request.select() if chooses else []
    if request.language == "dsl" and any(spec.op == "marlin_gemm" for spec in specs):
        specs += catalog.matching(request.machine.arch, _EXPERT_LAYER_HELPERS)
    bundle.require_replaceable(folder)
    if add:
        bundle.require_extensible(folder, _build.release(), chip.name)
    if not rebuild:
        command = recorded.command(request, folder, *(["--add"] if add else []))
        return _Order(folder, chip, specs, command)
    own, command = rebuilding.kernels(folder, chip)
    if not (own or specs):
        raise BundleError(f"no kernel of {folder} can be found again; give its --model or names")
    if not command:
        names = [spec.name for spec in own or specs]
        command = recorded.command(o.Request(arch=request.arch, patterns=names), folder)
    if chooses:
        command += f" && {recorded.command(request, folder, '--add')}"
    return _Order(folder, chip, list(dict.fromkeys([*own, *specs])), command)


def _print_table(specs: list[Spec], reports: list[Report]) -> None:
    """Print the registers and memory that each kernel takes."""
    width = max((len(spec.name) for spec in specs), default=0)
    print(f"{'kernel':<{width}}  registers  shared bytes  spilled bytes")
    for spec, report in zip(specs, reports, strict=True):
        figures = f"{report.registers:>9}  {spec.shared.nbytes:>12}  {report.spill_bytes:>13}"
        print(f"{spec.name:<{width}}  {figures}")
