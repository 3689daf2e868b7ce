"""Time cutegen beside whichever baselines are installed, and write JSON and a chart."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

import cutegen
from benchmarks import (
    baselines,
    command,
    decode,
    dsl,
    epilogue,
    fp8_moe,
    gemm,
    grouped,
    held_out,
    index,
    int4,
    latent,
    moe,
    overheads,
    plain_moe,
    prefill,
    report,
    variants,
    w4a8,
    w8a8,
    wide,
)
from benchmarks.case import OURS, Trial
from cutegen import archs
from cutegen.jit import tuning
from cutegen.runtime import compiler
from cutegen.tune import timing

_FAMILIES = (gemm, grouped, prefill, decode, moe, fp8_moe, plain_moe, w4a8, int4, w8a8, latent,
             index, wide, variants, epilogue)  # fmt: skip
CASES = {name: make for x in _FAMILIES for name, make in x.cases().items()}
OTHER_CASES = held_out.cases() | dsl.cases()  # they run only when asked for


def check(name: str, trial: Trial) -> tuple[dict[str, float | None], dict[str, str]]:
    """Return the errors of those whose result is right, and what went wrong with the others."""
    expected = trial.reference()
    errors: dict[str, float | None] = {}
    failed = {}
    for contender, call in trial.calls.items():
        try:
            output = call()  # contenders may share an output, and none may inherit it
            output.fill_(torch.nan if output.is_floating_point() else -1)
            result = trial.result(contender)
        except RuntimeError as error:
            failed[contender] = str(error)[:200]
            continue
        distance = float((result.reshape(expected.shape) - expected).norm() / expected.norm())
        if contender in trial.unchecked and result.isfinite().all():
            errors[contender] = None
        elif distance <= trial.tolerance:
            errors[contender] = round(distance, 6)
        else:
            failed[contender] = f"its error is {distance:.3g}"
    for contender, reason in failed.items():
        print(f"{name}: {contender} fails: {reason}", file=sys.stderr)
    return errors, failed


def measure(name: str, make: Callable[[], Trial]) -> dict[str, Any]:
    first = make()
    errors, failed = check(name, first)
    trials = timing.rotation(first, make, first.moved_bytes)
    times = timing.race({who: [trial.calls[who] for trial in trials] for who in errors})
    case = {
        "us": {who: round(us, 2) for who, us in times.items()},
        "error": errors,
        "failed": failed,
    }
    if OURS not in times:
        return case
    moved_bytes = sum(trial.moved_bytes for trial in trials) / len(trials)
    rates = {"tflops": first.flops / times[OURS] / 1e6, "gb_per_s": moved_bytes / times[OURS] / 1e3}
    return case | {rate: round(value) for rate, value in rates.items()}


def selected(patterns: Sequence[str]) -> list[str]:
    if not patterns:
        return [*CASES, *overheads.FAMILIES]
    known = [*CASES, *OTHER_CASES, *overheads.FAMILIES]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in known):
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(known)}")
    return [name for name in known if any(fnmatchcase(name, pattern) for pattern in patterns)]


def plan(patterns: Sequence[str], release: str | None) -> tuple[list[str], list[str]]:
    """Return the cases to time beside this release of vLLM, and notes on those of other releases.

    Such cases are left out, unless a pattern names nothing else. Then they run without vLLM.
    """
    asked, kept = selected(patterns), set()
    for names in [selected([pattern]) for pattern in patterns] or [asked]:
        kept.update([name for name in names if baselines.release_for(name) == release] or names)
    families: dict[tuple[str, str], dict[str, None]] = {}
    for name in asked:
        if (needed := baselines.release_for(name)) != release:
            fate = "Timed without vLLM's baselines" if name in kept else "Left out"
            families.setdefault((fate, needed), {})[name.rpartition("/")[0]] = None
    notes = [
        f"{fate}, because vLLM {needed} is not installed: {', '.join(names)}"
        for (fate, needed), names in families.items()
    ]
    return [name for name in asked if name in kept], notes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", help="such as 'gemm/m1-*', 'overheads/*', 'held-out/*' or 'dsl/*'"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--arch", help="whose kernels to time; by default the GPU's own")
    options = parser.parse_args()
    try:
        names, notes = plan(options.patterns, baselines.installed_release())
    except ValueError as error:
        parser.error(str(error))
    command.need_gpu()
    target = archs.get(options.arch or archs.of_capability(torch.cuda.get_device_capability()).name)
    cutegen.configure(arch=target.name)
    os.environ.setdefault(tuning.VARIABLE, "off")  # the figures are those of default settings
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    versions = {"cutegen": cutegen.__version__, "torch": torch.__version__}
    if vllm_version := baselines.vllm_version():
        versions["vllm"] = vllm_version
    results: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "arch": target.name,
        "versions": versions | {"compiler": str(compiler.find())},
        "cases": {},
    }
    print(results["gpu"], *notes, report.HEADER, sep="\n")
    for name in names:
        if name in overheads.FAMILIES:
            results[name] = {k: round(v, 2) for k, v in overheads.FAMILIES[name]().items()}
            print(*(f"{label}: {value}" for label, value in results[name].items()), sep="\n")
        else:
            results["cases"][name] = measure(name, (CASES | OTHER_CASES)[name])
            print(report.row(results, name), flush=True)
        command.write_json(options.out / "results.json", results)
    print(*report.summary(results), *notes, sep="\n")
    if report.families(results):
        report.chart(results, options.out / "results.png")
    print(f"wrote {options.out}")
    if any(OURS in case["failed"] for case in results["cases"].values()):
        sys.exit("cutegen failed a case")


if __name__ == "__main__":
    command.run(main)
