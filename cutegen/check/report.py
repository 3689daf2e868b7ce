"""The check's report, in Markdown."""

import ctypes
import platform
from collections.abc import Mapping, Sequence

import torch

from cutegen import archs
from cutegen.check.runner import Outcome
from cutegen.jit import build, checked
from cutegen.runtime import driver


def heading(card: driver.Device, own_build: checked.Build, language: str) -> list[str]:
    chip = archs.of_capability(card.capability)
    miscompile = build.compiler_for(language).known_miscompile(build.target_of(chip))
    return [
        "## cutegen check",
        "",
        f"- Card: {card.name}, {chip.name}, {card.sm_count} SMs",
        f"- Driver: {_driver_release()}for CUDA {'.'.join(map(str, driver.version()))}",
        f"- Compiler: {own_build['compiler']}, with {own_build['toolchain']}",
        *([f"- Warning: {miscompile}"] if miscompile else []),
        f"- cutegen {own_build['cutegen']}, torch {torch.__version__}, "
        f"Python {platform.python_version()} on {platform.machine()}",
    ]


def _driver_release() -> str:
    """Return the release and a comma, or nothing without NVML, which comes with the driver."""
    text = ctypes.create_string_buffer(80)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
    except (OSError, AttributeError):
        pass
    return f"{text.value.decode()}, " if text.value else ""


def section(
    arch: str,
    outcomes: Sequence[Outcome],
    entries: Mapping[str, checked.Entry],
    not_run: Mapping[str, str],
) -> list[str]:
    """Return one target's table, what follows for its opt-in schedules, and its failures."""
    passed = sum(entry["passed"] for entry in entries.values())
    lines = ["", f"### {arch}: {passed} of {len(entries)} schedules passed", ""]
    lines += ["| Schedules | Call | Result | Error | Bound | Time, us | Speedup |"]
    lines += ["|---|---|---|--:|--:|--:|--:|"]
    rows: dict[tuple[object, ...], list[Outcome]] = {}
    for outcome in outcomes:
        rows.setdefault((outcome.job.title, *outcome.job.schedules), []).append(outcome)
    lines += map(_row, rows.values())
    native = {name for x in outcomes if x.job.route.native for name in x.job.schedules}
    notes = [f"- `{name}`: {checked.standing(x)}." for name, x in entries.items() if name in native]
    notes += [f"- `{name}`: not run, since {reason}." for name, reason in not_run.items()]
    lines += ["", "Opt-in schedules:", "", *notes] if notes else []
    for outcome in outcomes:
        if outcome.failure:
            lines += ["", f"**Failed:** {outcome.job.title}", "", "```", outcome.failure, "```"]
    return lines


def _row(outcomes: Sequence[Outcome]) -> str:
    """Sum up the jobs that differ only in their tile configs. The first is the cost model's."""
    first, failures = outcomes[0], sum(bool(x.failure) for x in outcomes)
    result = "**FAILED**" if failures else "passed"
    if len(outcomes) > 1:
        result += f" ({failures or len(outcomes)} of {len(outcomes)} configs)"
    error = max((x.error for x in outcomes if x.error is not None), default=None)
    figures = (error, ".1e"), (first.bound, "g"), (first.us, ".1f"), (first.speedup, ".2f")
    cells = [", ".join(f"`{name}`" for name in first.job.schedules), first.job.title, result]
    cells += ["" if value is None else format(value, form) for value, form in figures]
    return f"| {' | '.join(cells)} |"


def ending(failures: int, is_recorded: bool) -> list[str]:
    verdict = f"**Failures: {failures}.**" if failures else "**Everything that ran passed.**"
    return ["", f"{verdict} {'The results are' if is_recorded else 'Nothing is'} recorded."]
