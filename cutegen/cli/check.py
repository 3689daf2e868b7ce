"""cutegen check"""

from pathlib import Path
from typing import Annotated

import typer

from cutegen import _settings, archs
from cutegen._errors import ArgumentError, StorageError
from cutegen.cli import shared
from cutegen.cli.values import count_option
from cutegen.core import dsl
from cutegen.jit import checked, kernels
from cutegen.runtime import driver, files

_MOST_SECONDS = 86_400


def check(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(help="Schedules or wildcards, such as 'attention/*'. [default: all]"),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="The target, or all that the GPU runs. [default: the GPU's]")
    ] = None,
    timeout: Annotated[
        int, count_option(most=_MOST_SECONDS, help="Seconds after which a call counts as hung.")
    ] = 60,
    jobs: Annotated[
        int | None, count_option(help="Parallel compilers. [default: one per core]")
    ] = None,
    language: Annotated[
        str, typer.Option(help=f"cpp for CuTe C++, or dsl for CuTe DSL, on {dsl.TARGET}.")
    ] = "cpp",
) -> None:
    """Run every schedule on this GPU against a reference, time it, and record what passed.

    The report is Markdown, and the exit status is 1 if anything failed. The ops then take those of
    Blackwell's opt-in schedules that passed and were faster.
    """
    _settings.checked_language("--language", language)
    asked = None if arch is None or arch == "all" else archs.get(arch)
    # Only C++ kernels are opt-in, so a check of the DSL's has nothing to record.
    if file := checked.FILE.path() if language == "cpp" else None:
        _require_writable(file)
    card = shared.card("check", language)
    targets = _targets(card, asked, arch == "all", language)

    from cutegen.check.session import Session

    session = Session(
        card=card,
        language=language,
        patterns=patterns or [],
        timeout=timeout,
        processes=jobs,
        file=file,
        progress=shared.progress,
    )
    if not session.run(targets, lambda lines: print(*lines, sep="\n", flush=True)):
        raise typer.Exit(1)


def _require_writable(record: Path) -> None:
    """Refuse a record that could not be stored, before minutes are spent on it."""
    checked.FILE.read(record)
    try:
        files.require_folder(record.resolve().parent)
    except StorageError as error:
        raise StorageError(f"{error}; set {checked.FILE.variable} to a file, or to off") from None


def _targets(
    card: driver.Device, asked: archs.Arch | None, every: bool, language: str
) -> list[archs.Arch]:
    own = archs.get(archs.of_capability(card.capability).name)
    found = [x for x in archs.ARCHS.values() if not own.lacks(x)] if every else [asked or own]
    kernels.machine(0, _settings.Settings(arch=found[0].name, native=False))  # it may refuse
    if language == "dsl" and not (found := [x for x in found if x.name == dsl.TARGET]):
        raise ArgumentError(f"--language is dsl; it needs the target {dsl.TARGET}")
    return found
