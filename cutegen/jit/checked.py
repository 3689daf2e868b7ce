"""The record of `cutegen check`: for each card and target, what became of each schedule.

An entry has "passed", "date", "build" as `this_build` gives it, and "speedups": for an opt-in
schedule, the default kernels' time over its own on each call that decides whether it is chosen.
"""

import contextlib
import importlib.metadata
import math
import statistics
import warnings
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cutegen import archs
from cutegen._errors import CompilerNotFoundError, TuningError, TuningWarning
from cutegen.archs import Chip
from cutegen.core.render import INCLUDE_DIR
from cutegen.jit import build
from cutegen.jit.card_file import CardFile
from cutegen.runtime.artifact import Source

_NOISE = 0.03  # a smaller difference in time counts as none

Build = Mapping[str, str]
Entry = Mapping[str, Any]


def _entry_fault(entry: Any) -> str | None:
    if not isinstance(entry, dict) or not isinstance(entry.get("passed"), bool):
        return "does not say whether it passed"
    if not isinstance(speedups := entry.get("speedups"), dict):
        return "has no speedups"
    if not all(type(x) in (int, float) and 0 < x < math.inf for x in speedups.values()):
        return "has a speedup that is no positive number"
    return None if isinstance(entry.get("build"), dict) else "names no build"


FILE = CardFile(
    noun="check record",
    format="cutegen check",
    version=1,
    variable="CUTEGEN_CHECK_FILE",
    usual_name="check.json",
    entry_fault=_entry_fault,
)


def this_build(chip: Chip, language: str = "cpp") -> Build:
    """Return what decides the machine code of the kernels that this process compiles."""
    found = build.compiler_for(language)
    # The cache's key covers the compiler's exact build, its flags and the libraries' headers.
    probe = Source("probe", "#include <cute/tensor.hpp>\n", "", INCLUDE_DIR, 0, language)
    digest = found.key(probe, build.target_of(chip))[:12]
    toolchain = f"cutlass {importlib.metadata.version('nvidia-cutlass')} {digest}"
    return {"cutegen": build.release(), "compiler": str(found), "toolchain": toolchain}


def builds_in_use(chip: Chip, bundle_compilers: Collection[str] = ()) -> list[Build]:
    """Return what is known of the build of each source of kernels: the bundles and the compiler."""
    builds: list[Build] = [{"cutegen": build.release(), "compiler": x} for x in bundle_compilers]
    with contextlib.suppress(CompilerNotFoundError):
        builds.append(this_build(chip))
    return builds


def is_current(entry: Entry, builds: Collection[Build]) -> bool:
    """Whether an entry speaks of the kernels that all of these builds give."""
    return bool(builds) and all(x.items() <= entry["build"].items() for x in builds)


def _is_preferred(entry: Entry) -> bool:
    """Whether a schedule passed, was faster on average, and was no slower on any call."""
    speedups = entry["speedups"].values()
    if not (entry["passed"] and speedups):
        return False
    return statistics.geometric_mean(speedups) >= 1 + _NOISE and min(speedups) >= 1 - _NOISE


def standing(entry: Entry) -> str:
    """Say what an entry means for an opt-in schedule."""
    if not entry["passed"]:
        return "failed, so it is off"
    if not (speedups := sorted(entry["speedups"].values())):
        return "passed, but was not timed against the default kernels, so it is off"
    span = " to ".join(dict.fromkeys(f"{x:.2f}" for x in (speedups[0], speedups[-1])))
    choice = "on" if _is_preferred(entry) else "off"
    return f"passed, at {span} times the default kernels' speed, so it is {choice}"


def entries(file: Path | None, card: str, arch: str) -> dict[str, Entry]:
    return dict(FILE.read(file)["cards"].get(card, {}).get(arch, {})) if file else {}


@cache
def preferred(
    file: Path | None, card: str, chip: Chip, bundle_compilers: frozenset[str]
) -> frozenset[str]:
    """Return the opt-in schedules that the ops may choose. They read the file once."""
    arch = archs.get(chip.name).name
    try:
        fast = {name: x for name, x in entries(file, card, arch).items() if _is_preferred(x)}
    except TuningError as error:
        warnings.warn(f"{error}. The ops take no opt-in kernel.", TuningWarning, stacklevel=1)
        return frozenset()
    builds = builds_in_use(chip, bundle_compilers) if fast else []
    return frozenset(name for name, entry in fast.items() if is_current(entry, builds))


def store(file: Path, card: str, arch: str, new: Mapping[str, Entry]) -> None:
    FILE.store(file, card, arch, new)
    preferred.cache_clear()
